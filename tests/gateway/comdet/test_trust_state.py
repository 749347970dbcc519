from lipgate_gateway.comdet.trust_state import LEARNING_ROUNDS, SUSPICION_EXPIRY_ROUNDS, Evidence, TrustStateMachine


def count_rounds_to_transition(machine):
    return next(count for count in range(1, 10_000) if machine.advance_round([]))


def test_learning_ends_after_a_fixed_number_of_rounds():
    machine = TrustStateMachine("learning")
    assert count_rounds_to_transition(machine) == LEARNING_ROUNDS
    assert machine.state == "trusted"


def test_each_suspicion_doubles_the_recovery_time_until_one_expires():
    machine = TrustStateMachine("trusted")
    for expected_rounds in (15, 30, 60):
        assert machine.advance_round([Evidence("anomaly")]) == ("suspect", ("anomaly",))
        assert count_rounds_to_transition(machine) == expected_rounds
        assert machine.reasons == ()
    for _ in range(SUSPICION_EXPIRY_ROUNDS):
        machine.advance_round([])
    assert machine.suspicion_count == 2


def test_conclusive_evidence_quarantines_and_clean_rounds_do_not_release():
    machine = TrustStateMachine("trusted")
    assert machine.advance_round([Evidence("a"), Evidence("b", is_conclusive=True)]) == ("quarantined", ("a", "b"))
    assert not any(machine.advance_round([]) for _ in range(2 * SUSPICION_EXPIRY_ROUNDS))
