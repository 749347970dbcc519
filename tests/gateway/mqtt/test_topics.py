"""Properties of topic filters and generated topics."""

from hypothesis import given
from hypothesis import strategies as st
from paho.mqtt.client import topic_matches_sub

from lipgate_gateway.integrations.topics import OutputTopics
from lipgate_gateway.mqtt.acl import is_covered_by_filter

TOPICS = st.lists(st.sampled_from(["a", "b", ""]), min_size=1, max_size=4).map("/".join)
TOPIC_FILTERS = st.builds(
    lambda levels, last_level: "/".join([*levels, last_level]),
    st.lists(st.sampled_from(["a", "b", "+"]), max_size=3),
    st.sampled_from(["a", "+", "#"]),
)


@given(TOPIC_FILTERS, TOPIC_FILTERS, st.lists(TOPICS, min_size=20))
def test_covered_filter_matches_no_forbidden_topic(allowed_filter, requested_filter, topics):
    for topic in topics:
        assert is_covered_by_filter(topic, allowed_filter) == topic_matches_sub(allowed_filter, topic)
        if is_covered_by_filter(requested_filter, allowed_filter) and topic_matches_sub(requested_filter, topic):
            assert is_covered_by_filter(topic, allowed_filter)


@given(st.lists(st.text(min_size=1), min_size=2, max_size=2, unique=True))
def test_device_name_is_escaped_to_one_unique_topic_level(names):
    topics = OutputTopics("site")
    first, second = (topics.get_device_topic("state", name).removeprefix("site/out/state/") for name in names)
    assert first != second and first.isascii() and not set(first) & set("/+#. \0")
