import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorasync.proxy import Router, block_hashes

TEMPLATE = [0] * 4
CACHE_RULES = st.sampled_from(["prefix", "published"])
PROMPTS = st.lists(st.integers(0, 1), max_size=14)
LOADS = st.dictionaries(st.integers(0, 3), st.integers(0, 12), min_size=1)
TRAFFIC = st.lists(st.tuples(PROMPTS, LOADS), max_size=40)


def problem(number):
    return TEMPLATE + [number] * 12


def test_hashes_cover_whole_blocks_and_all_before_them():
    assert len(block_hashes(list(range(11)), 4)) == 2
    assert block_hashes([1, 2, 3, 4], 2)[0] == block_hashes([1, 2, 9, 9], 2)[0]
    assert block_hashes([1, 2, 3, 4], 2)[1] != block_hashes([9, 9, 3, 4], 2)[1]
    assert block_hashes([1, 2], 2, "v1") != block_hashes([1, 2], 2, "v2")


@pytest.mark.parametrize(("rule", "allowed"), [("prefix", 16), ("published", 8)])
def test_affinity_holds_up_to_the_rules_imbalance(rule, allowed):
    router = Router(2, rule, block_size=4)
    assert router.route(problem(1), {0: 0, 1: 0}) == (0, "unmatched", 0)
    assert router.route(problem(1), {0: allowed, 1: 0}) == (0, "affinity", 4)
    assert router.route(problem(1), {0: allowed + 1, 1: 0}) == (1, "spill", 0)


def test_the_published_rule_discounts_a_block_with_two_successors():
    router = Router(3, "published", block_size=4)
    router.route(problem(1), {0: 0})
    assert router.route(problem(2), {0: 1, 1: 0, 2: 0}).kind == "affinity"  # the template is not yet known as one
    assert router.route(problem(3), {0: 1, 1: 0, 2: 0}) == (1, "unmatched", 0)


def test_the_published_rule_discounts_what_every_replica_has():
    router = Router(2, "published", block_size=4)
    for replica in (0, 1):
        router.route(problem(1), {replica: 0})
    assert router.route(problem(1), {0: 1, 1: 0}) == (1, "unmatched", 4)


def test_a_template_is_worth_its_share_of_the_imbalance():
    for load, replica in [(2, 0), (3, 1)]:  # one block in four, of half of 16
        router = Router(2, block_size=4)
        router.route(problem(1), {0: 0})
        assert router.route(problem(2), {0: load, 1: 0}).replica == replica


@pytest.mark.parametrize(("rule", "replica"), [("prefix", 0), ("published", 1)])
def test_only_the_prefix_rule_keeps_conversations_that_fork(rule, replica):
    router = Router(2, rule, block_size=4)
    for reply in ([], [7] * 40, [8] * 40):
        router.route(problem(1) + reply, {0: 0})
    assert router.route(problem(1) + [9] * 40, {0: 3, 1: 0}).replica == replica


@pytest.mark.parametrize("rule", ["prefix", "published", "round_robin"])
def test_ties_go_in_turn(rule):
    router = Router(3, rule, block_size=4)
    assert [router.route([n] * 8, {0: 0, 1: 0, 2: 0}).replica for n in range(5)] == [0, 1, 2, 0, 1]


def test_a_forgotten_replica_has_no_matches():
    router = Router(2, block_size=4)
    router.route(problem(1), {0: 0})
    router.forget(0)
    assert router.route(problem(1), {0: 1, 1: 0}) == (1, "unmatched", 0)


@given(CACHE_RULES, TRAFFIC)
def test_every_choice_is_allowed_balanced_and_truthful(rule, traffic):
    router, sent = Router(4, rule, block_size=2, imbalance=5), {replica: [] for replica in range(4)}

    def match(prompt, replica):
        blocks = range(1, len(prompt) // 2 + 1)
        return max((n for n in blocks for old in sent[replica] if old[: 2 * n] == prompt[: 2 * n]), default=0)

    for prompt, load in traffic:
        replica, kind, matched = router.route(prompt, load)
        assert matched == match(prompt, replica)
        if kind == "affinity":
            assert load[replica] <= min(load.values()) + 5
            assert 0 < matched == max(match(prompt, other) for other in load)
        else:
            assert load[replica] == min(load.values())
        sent[replica].append(prompt)


@given(CACHE_RULES, TRAFFIC)
def test_memory_is_bounded_and_the_latest_prompt_is_kept(rule, traffic):
    router = Router(4, rule, block_size=2, capacity=10)
    for prompt, load in traffic:
        replica = router.route(prompt, load).replica
        assert max(len(router._served_by), len(router._successor), len(router._prompt_ends)) <= 10
        assert router.matched_blocks(block_hashes(prompt, 2), replica) == len(prompt) // 2
