"""No partition, schedule or activation checkpointing mode changes what a model learns."""

import pytest
from support.cases import CASES
from support.training import MODES, check_case

DELICATE = ["token_ids", "dict_changed_in_place", "in_place_relu", "batch_norm", "statistic_updated_in_place"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("stages", [1, 2, 3])
@pytest.mark.parametrize("case", CASES)
def test_equals_the_plain_loop(case, stages, mode):
    check_case(case, stages, MODES[mode])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", [*DELICATE, "large_activations", "tied_by_spec"])
def test_gpipe(case, mode):
    check_case(case, 2, MODES[mode] | {"schedule": "gpipe"})


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("interval", [2, 7])
@pytest.mark.parametrize("case", [*DELICATE, "adapters_on_frozen_embedding", "skip_connection"])
def test_blocks_of_several_layers(case, interval, use_reentrant):
    check_case(case, 2, {"activation_checkpoint_interval": interval, "use_reentrant": use_reentrant})


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
@pytest.mark.parametrize("micro_batches", [1, 2, 3, 7])
def test_any_count_of_micro_batches(micro_batches, schedule):
    check_case("large_activations", 4, MODES["non-reentrant"] | {"schedule": schedule}, micro_batches=micro_batches)


def test_very_many_micro_batches():
    check_case("plain", 2, {"schedule": "gpipe"}, micro_batches=70)


@pytest.mark.parametrize("method", ["parameters", "type:linear", [1, 2], [4, 5], [1, 5]], ids=str)
def test_any_partition(method):
    check_case("in_place_relu", 3, MODES["reentrant"], {"partition_method": method})


@pytest.mark.parametrize("stages", [1, 2, 3])
@pytest.mark.parametrize("case", ["tied_by_spec", "tied_by_sharing_a_parameter", "tied_by_sharing_a_module"])
def test_ties_with_replicas(case, stages):
    check_case(case, stages, MODES["non-reentrant"], replicas=2)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", ["batch_norm", "statistic_updated_in_place", "statistic_rebound"])
def test_buffers_follow_replica_0(case, mode):
    check_case(case, 2, MODES[mode], replicas=2)
