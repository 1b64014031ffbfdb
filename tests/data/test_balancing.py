"""Dividing rows into micro-batches, and joining them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stagewise.data.balancing import Balancer
from stagewise.data.collation import Collator
from stagewise.model.rows import RowFormat


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    data=st.data(),
    packs=st.booleans(),
    replicas=st.integers(1, 3),
    per_replica=st.integers(1, 12),
    count=st.integers(1, 8),
    capacity=st.integers(1, 400),
)
def test_every_row_is_used_once_and_within_the_capacity(data, packs, replicas, per_replica, count, capacity):
    size = replicas * per_replica
    lengths = data.draw(st.lists(st.integers(1, 200), min_size=size, max_size=size))
    balancer = Balancer(packs, 512.0, count, capacity)
    needed = balancer.count_for(lengths, replicas)
    shares = balancer.divide(lengths, replicas, needed)
    assert min(count, per_replica) <= needed <= per_replica
    assert [len(share) for share in shares] == [needed] * replicas
    groups = [group for share in shares for group in share]
    assert sorted(row for group in groups for row in group) == list(range(size))
    for own in ([lengths[row] for row in group] for group in groups):
        assert len(own) == 1 or (sum(own) if packs else len(own) * max(own)) <= capacity


def test_costs_are_equal_across_replicas_and_small_at_the_ends():
    lengths = torch.randint(10, 300, (256,), generator=torch.Generator().manual_seed(0)).tolist()
    balancer = Balancer(True, 2048.0, 8, 10**6)
    costs = [
        [balancer.cost([lengths[at] for at in group]) for group in each] for each in balancer.divide(lengths, 2, 8)
    ]
    assert max(map(max, costs)) < 1.01 * min(map(min, costs))
    skewed = [500, 300, 200, 100, 50]
    assert [skewed[row] for (row,) in balancer.divide(skewed, 1, 5)[0]] == [100, 300, 500, 200, 50]


ROWS = [
    {"input_ids": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0], "labels": [5, 6, 7, -100]},
    {"input_ids": torch.tensor([8, 9]), "attention_mask": torch.ones(2), "labels": torch.tensor([8, 9])},
]


def as_lists(batch):
    return {key: value.tolist() for key, value in batch.items()}


def test_a_pack_has_no_padding_and_no_label_across_rows():
    batch = Collator(RowFormat(is_pair=False, packs=True, shifts=True), None)(ROWS)
    expected = {"input_ids": [5, 6, 7, 8, 9], "labels": [-100, 6, 7, -100, 9], "position_ids": [0, 1, 2, 0, 1]}
    assert as_lists(batch) == {key: [values] for key, values in expected.items()}
    assert ROWS[1]["labels"].tolist() == [8, 9]


def test_rows_that_cannot_be_packed_are_padded():
    left = {"input_ids": [0, 4], "attention_mask": [0, 1], "labels": [-100, 4]}
    batch = as_lists(Collator(RowFormat(is_pair=False, pad_id=3, packs=True), None)([ROWS[0], left]))
    assert batch == {
        "input_ids": [[5, 6, 7], [0, 4, 3]],
        "attention_mask": [[1, 1, 1], [0, 1, 0]],
        "labels": [[5, 6, 7], [-100, 4, -100]],
    }


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"input_ids": []}], "no tokens"),
        ([{"input_ids": [1]}, {"input_ids": [1], "labels": [1]}], "one row has the keys"),
        ([(torch.ones(2), 0), (torch.ones(3), 0)], "Pass a collate_fn"),
    ],
)
def test_bad_rows(rows, message):
    with pytest.raises(TypeError, match=message):
        Collator(RowFormat(), None)(rows)


def test_padding_keeps_the_documents_of_a_row_apart_and_other_columns_pass():
    rows = [{"input_ids": [1] * size, "position_ids": [0, 1, 0][:size], "prompt": [1] * (4 - size)} for size in (3, 1)]
    assert "attention_mask" not in Collator(RowFormat(is_pair=False), None)(rows)
    packed = Collator(RowFormat(is_pair=False, packs=True), None)(rows)
    assert packed["position_ids"].tolist() == [[0, 1, 0, 0]]
    assert [each.tolist() for each in packed["prompt"]] == [[1], [1, 1, 1]]
