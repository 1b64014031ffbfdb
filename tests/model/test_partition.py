"""Split points are as good as a brute-force search finds, and never leave a stage empty."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.ranks import on_ranks
from torch import nn

from stagewise import ConfigError, LayerSpec, PipelineModule
from stagewise.model.partition import choose_bounds

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@st.composite
def problems(draw, weight):
    weights = draw(st.lists(weight, min_size=1, max_size=10))
    return weights, draw(st.integers(1, len(weights)))


def loads(weights, bounds):
    return [sum(weights[start:stop]) for start, stop in itertools.pairwise(bounds)]


def assert_best(bounds, weights, chunks):
    every = [(0, *points, len(weights)) for points in itertools.combinations(range(1, len(weights)), chunks - 1)]
    assert bounds in every
    assert max(loads(weights, bounds)) == min(max(loads(weights, other)) for other in every)


@seeded
@given(problems(st.integers(0, 5) | st.integers(0, 10**10)))
def test_by_parameters_the_heaviest_stage_is_as_light_as_can_be(problem):
    weights, chunks = problem
    assert_best(choose_bounds("parameters", ["Layer"] * len(weights), chunks, lambda: weights), weights, chunks)


@seeded
@given(problems(st.booleans()).filter(lambda problem: any(problem[0])))
def test_by_type_the_matching_layers_are_evened_out(problem):
    matches, chunks = problem
    names = ["GPTBlock" if match else "Norm" for match in matches]
    assert_best(choose_bounds("type:block$", names, chunks, list), matches, chunks)


@seeded
@given(problems(st.just(1)))
def test_uniform_gives_the_remainder_to_the_first_stages(problem):
    ones, chunks = problem
    bounds = choose_bounds("uniform", ["Layer"] * len(ones), chunks, list)
    assert_best(bounds, ones, chunks)
    sizes = loads(ones, bounds)
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] - sizes[-1] <= 1


@pytest.mark.parametrize("points", [[2], [0, 2], [2, 2], [3, 2], [2, 5], [1.5, 3], None], ids=str)
def test_invalid_split_points_raise(points):
    with pytest.raises(ConfigError, match="2 increasing layer indices from 1 to 4"):
        choose_bounds(points, ["Layer"] * 5, 3, list)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("unifrom", "Did you mean 'uniform'"),
        ("type:Block", "matches no layer"),
        ("type:(", "invalid regular expression"),
    ],
)
def test_an_invalid_method_raises(method, message):
    with pytest.raises(ConfigError, match=message):
        choose_bounds(method, ["Layer"] * 5, 3, list)


def parts(method):
    layers = [
        nn.Linear(99, 99).requires_grad_(False),
        nn.Linear(2, 2),
        abs,
        nn.Linear(2, 2),
        LayerSpec(nn.Linear, 9, 9),
    ]
    return PipelineModule(layers, num_stages=2, partition_method=method).parts


@pytest.mark.parametrize(("method", "point"), [("parameters", 4), ("Uniform", 3), ([1], 1)], ids=str)
def test_a_module_is_split_by_its_method(method, point):
    assert on_ranks(2, parts, method) == [[0, point, 5]] * 2
