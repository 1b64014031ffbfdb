import pickle

import pytest

from stagewise.distributed.topology import PipeDataParallelTopology, PipeModelDataParallelTopology, ProcessTopology
from stagewise.errors import ConfigError


def test_the_last_axis_varies_fastest():
    topology = PipeDataParallelTopology(num_pp=2, num_dp=3)
    assert topology.world_size() == 6
    assert topology.get_rank(data=1, pipe=1) == 4
    assert topology.get_coord(5)._asdict() == {"pipe": 1, "data": 2}
    assert topology.get_axis_comm_lists("pipe") == [[0, 3], [1, 4], [2, 5]]
    assert topology.get_axis_comm_lists("data") == [[0, 1, 2], [3, 4, 5]]
    assert topology.get_axis_list("data", 2) == [2, 5]


def test_the_model_axis_comes_last():
    topology = PipeModelDataParallelTopology(num_pp=2, num_mp=2, num_dp=3)
    assert topology.axes == topology.get_axis_names() == ["pipe", "data", "model"]
    assert topology.dims == [2, 3, 2]
    assert topology.filter_match(pipe=1, model=0) == [6, 8, 10]
    assert topology.get_axis_comm_lists("data") == [[0, 2, 4], [1, 3, 5], [6, 8, 10], [7, 9, 11]]
    assert [topology.get_rank(**topology.get_coord(rank)._asdict()) for rank in range(12)] == list(range(12))


def test_an_absent_axis_has_no_size_and_no_groups():
    topology = PipeDataParallelTopology(2, 2)
    assert (topology.get_dim("model"), topology.get_axis_comm_lists("model")) == (0, [])


def test_a_topology_can_be_sent_to_another_process():
    copy = pickle.loads(pickle.dumps(PipeDataParallelTopology(2, 3)))
    assert type(copy) is PipeDataParallelTopology
    assert copy.get_coord(4).pipe == 1


@pytest.mark.parametrize(
    ("axes", "dims", "message"),
    [
        (["pipe", "data"], [2], "one size for each"),
        ([], [], "a list of axes"),
        (["pipe"], [0], "'pipe' axis has size 0"),
        (["pipe"], [4 / 2], "size 2.0. Use an integer"),
        (["pipe", "pipe"], [1, 2], "distinct names"),
    ],
)
def test_an_invalid_topology_raises(axes, dims, message):
    with pytest.raises(ConfigError, match=message):
        ProcessTopology(axes, dims)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda topology: topology.get_rank(pipe=0), "'data' axis too"),
        (lambda topology: topology.get_rank(pipe=0, data=2), "data=2 is outside"),
        (lambda topology: topology.get_coord(-1), "ranks are 0 to 3"),
        (lambda topology: topology.filter_match(model=0), "no 'model' axis"),
    ],
)
def test_coordinates_outside_the_topology_raise(ask, message):
    with pytest.raises(ConfigError, match=message):
        ask(PipeDataParallelTopology(2, 2))
