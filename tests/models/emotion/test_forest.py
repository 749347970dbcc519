import numpy as np
from sklearn.tree import ExtraTreeClassifier

from lipgate_models.emotion.forest import RandomForest, fit_forest


def test_stored_forest_matches_scikit_learn(monkeypatch):
    trees = []
    original_fit = ExtraTreeClassifier.fit

    def record_fit(tree, *arguments):
        trees.append(tree)
        return original_fit(tree, *arguments)

    monkeypatch.setattr(ExtraTreeClassifier, "fit", record_fit)
    training_features, test_features = np.random.default_rng(0).normal(size=(2, 300, 5)).astype(np.float32)
    labels = training_features[:, :3].argmax(1)
    arrays = fit_forest(training_features, labels, class_count=4, tree_count=20, min_leaf_size=3).to_arrays("voice")
    forest = RandomForest.from_arrays(arrays, "voice")

    expected = np.mean([tree.predict_proba(test_features) for tree in trees], 0)
    assert np.abs(forest.compute_vote_fractions(test_features)[:, :3] - expected).mean() < 0.002
    assert not forest.predict_probabilities(test_features)[:, 3].any()
