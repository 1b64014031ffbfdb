import copy
import dataclasses
import json
import math
import pickle
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagewise.config import Batch, Choice, Pipeline, load_settings
from stagewise.config.files import MAX_BYTES
from stagewise.config.foreign import FOREIGN_KEYS
from stagewise.errors import ConfigError

pytestmark = pytest.mark.filterwarnings("error")
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

TOTAL, SIZE, COUNT = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
FULL = {
    TOTAL: 64,
    SIZE: 8,
    "gradient_clipping": 0.5,
    "optimizer": {"type": "Adam", "params": {"lr": 0.001, "betas": [0.0, 0.99]}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_type": "linear"}},
    "pipeline": {"activation_checkpoint_interval": 1, "use_reentrant": False},
}


def load(**keys):
    return load_settings({TOTAL: 8, **keys}, 1)


def load_file(folder, content):
    path = folder / "job.json"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_settings(path, 2)


def test_defaults():
    got = load()
    assert (got.gradient_clipping, got.clipping_is_default) == (1.0, True)
    assert (got.optimizer, got.scheduler, got.steps_per_print) == (None, None, None)
    pipeline = dataclasses.asdict(got.pipeline)
    assert (pipeline.pop("offload"), pipeline.pop("host_memory_budget")) == ((), "auto")
    assert tuple(pipeline.values()) == (0, True, "auto", None, None, "first_stage", False, None, 300, 1800)
    assert not load(gradient_clipping=1.0).clipping_is_default
    with pytest.raises(dataclasses.FrozenInstanceError):
        got.pipeline.shuffle = True


def test_every_pipeline_key_is_read():
    want = Pipeline(
        activation_checkpoint_interval=2,
        use_reentrant=False,
        schedule="gpipe",
        labels="last_stage",
        shuffle=True,
        shuffle_seed=2**63 + 1,
        timeout=0.5,
        stall_timeout=9,
    )
    assert load(pipeline=dataclasses.asdict(want) | {"schedule": "GPipe", "labels": "LAST_STAGE"}).pipeline == want


def test_the_config_of_deepspeeds_own_test_runs():
    config = {
        TOTAL: 4,
        "grandient_accumulation_steps": 1,
        "steps_per_print": 20,
        "optimizer": {"type": "Adam", "params": {"lr": 0.001, "betas": [0.9, 0.999], "weight_decay": 3e-7}},
        "zero_optimization": {"stage": 0},
        "fp16": {"enabled": False},
        "pipeline": {"seed_layers": True, "activation_checkpoint_interval": 1, "use_reentrant": False},
        "local_rank": 3,
    }
    with pytest.warns(UserWarning, match=f"'grandient_accumulation_steps'.*Did you mean '{COUNT}'") as caught:
        got = load_settings(config, 2)
    assert len(caught) == 1
    assert got.batch == Batch(4, 2, 1)


@seeded
@given(st.integers(1, 64), st.integers(1, 64), st.integers(1, 8), st.sampled_from([TOTAL, SIZE, COUNT, None]))
def test_any_two_batch_keys_fix_the_third(size, count, replicas, left_out):
    config = {TOTAL: size * count * replicas, SIZE: size, COUNT: count}
    config.pop(left_out, None)
    assert load_settings(config, replicas).batch == Batch(size * count * replicas, size, count)


@pytest.mark.parametrize("config", [{TOTAL: 12}, {SIZE: 4}, {TOTAL: 12.0, SIZE: None}])
def test_one_size_alone_means_one_micro_batch(config):
    assert repr(load_settings(config, 3).batch) == repr(Batch(12, 4, 1))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({COUNT: 4}, "no batch size"),
        ({TOTAL: 64, SIZE: 8, COUNT: 2}, "is 64, but .* 8 × .* 2 × 2 data-parallel replicas = 32"),
        ({TOTAL: 30, SIZE: 4}, "not a multiple of .* = 8. Use 24 or 32"),
        ({TOTAL: 1}, "Use 2"),
    ],
)
def test_batch_errors_show_the_numbers(config, message):
    with pytest.raises(ConfigError, match=message):
        load_settings(config, 2)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pipeline": {"use_reentrant": "false"}}, "'pipeline.use_reentrant'.*write false without quotes"),
        ({"pipeline": {"use_reentrant": 0}}, "true or false"),
        ({"pipeline": {"use_rentrant": False}}, "Did you mean 'use_reentrant'"),
        ({"pipeline": {"gradient_clipping": 1}}, "belongs at the top level"),
        ({"pipeline": {"schedule": "g-pipe"}}, "Did you mean 'gpipe'"),
        ({"pipeline": {"timeout": 0}}, "above 0"),
        ({"pipeline": {"activation_checkpoint_interval": True}}, "whole number"),
        ({"pipeline": {"activation_checkpoint_interval": 1.5}}, "whole number"),
        ({"pipeline": [1]}, "'pipeline'.*a section"),
        ({TOTAL: "auto"}, f"'{TOTAL}'.*Hugging Face Trainer"),
        ({TOTAL: "8"}, "write 8 without quotes"),
        ({TOTAL: 0}, "1 or more"),
        ({"gradient_clipping": math.nan}, "'gradient_clipping' is nan"),
        ({"gradient_clipping": -1}, "0 for no clipping"),
        ({"gradient_clipping": None}, "0 for no clipping"),
        ({"optimizer": {"params": {}}}, "'optimizer.type' is missing"),
        ({"optimizer": {"type": "Adam", "lr": 1}}, "belongs inside 'optimizer.params'"),
        ({"optimizer": {"type": "Adam", "params": {"betas": ["auto", 1]}}}, r"'optimizer.params.betas\[0\]'"),
        ({"fp16": {"enabled": "false"}}, "without quotes"),
        ({"bf16": {"enable": True}}, "Did you mean 'enabled'"),
    ],
)
def test_a_mistake_is_named_with_its_fix(keys, message):
    with pytest.raises(ConfigError, match=message):
        load(**keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"use_reentrant": False}, "belongs in the 'pipeline' section"),
        ({"pipeline.use_reentrant": False}, "belongs in the 'pipeline' section"),
        ({"lr": 0.1}, "'optimizer.params.lr'"),
        ({"my_run_name": "a"}, "ignored.$"),
        ({"comet": {"enabled": True}}, "no such logs"),
        ({"wandb": {"enabled": True, "projekt": "x"}}, "wandb.projekt"),
        ({"pipeline": {"shuffle_seed": 1}}, "unless 'pipeline.shuffle'"),
    ],
)
def test_a_setting_without_effect_warns(keys, message):
    with pytest.warns(UserWarning, match=message):
        assert load(**keys).pipeline.use_reentrant


@pytest.mark.parametrize(
    ("key", "on", "off"),
    [
        *(
            (key, {"enabled": True}, {"enabled": False, "other": 1})
            for key in ("amp", "elasticity", "curriculum_learning", "data_efficiency")
        ),
        ("sparse_gradients", True, False),
        ("sparse_attention", {"mode": "fixed"}, {}),
        ("gradient_allreduce_op", "sum", "mean"),
        ("compression_training", {"a": {"b": {"enabled": True}}}, {"a": {"b": {"enabled": False}}}),
    ],
)
def test_a_missing_feature_is_refused_only_when_on(key, on, off):
    assert load(**{key: off}) == load()
    with pytest.raises(ConfigError, match=f"'{key}.*does not support"):
        load(**{key: on})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"zero_optimization": {"stage": 2}}, "shards the gradients"),
        ({"zero_optimization": {"stage": 3}}, "shards the weights"),
        ({"zero_optimization": {"stgae": 1}}, "Did you mean 'stage'"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "offload_optimizer.device"),
        ({"zero_optimization": {"offload_param": {"device": "cpu"}}}, "'pipeline.offload'"),
        ({"pipeline": {"offload": ["weigths"]}}, "Did you mean 'weights'"),
        ({"pipeline": {"offload": True}}, "or a list of any of"),
        ({"pipeline": {"memory_budget": ["1GiB", None]}}, r"memory_budget\[1\]"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "Keep one"),
        ({"fp16": {"enable": True}}, "Did you mean 'enabled'"),
        ({"bf16": {"enabled": "auto"}}, "'bf16.enabled'"),
        ({"torch_autocast": {"enabled": True, "dtype": "float32"}}, "'torch_autocast.dtype'"),
        ({"pipeline": {"memory_budget": "20G"}}, "20GiB"),
    ],
)
def test_precision_zero_and_budget_refusals(keys, message):
    with pytest.raises(ConfigError, match=message):
        load(**keys)


def test_precision_and_zero_when_off():
    zero = {"stage": 0, "reduce_bucket_size": 5e8, "offload_param": {"device": "none"}}
    assert (
        load(fp16={"enabled": False, "loss_scale": "auto"}, bf16={"enabled": False}, zero_optimization=zero) == load()
    )


def test_infinity_means_never_print():
    assert load(steps_per_print=math.inf).steps_per_print is None
    assert load(steps_per_print=5e8).steps_per_print == 500_000_000


def test_settings_and_the_users_dict_share_nothing():
    config = copy.deepcopy(FULL)
    got = load_settings(config, 2)
    assert config == FULL
    config["optimizer"]["params"]["betas"][0] = 0.5
    assert got.optimizer == Choice("Adam", {"lr": 0.001, "betas": [0.0, 0.99]})
    assert pickle.loads(pickle.dumps(got)) == got


def test_flat_settings_differ_only_where_ranks_disagree():
    def flat(rank, rate):
        scheduler = {"type": "LambdaLR", "params": {"lr_lambda": [lambda _: 1, object()]}}
        return load(local_rank=rank, scheduler=scheduler, optimizer={"type": "SGD", "params": {"lr": rate}}).as_dict()

    assert flat(0, 1) == flat(1, 1.0)
    assert flat(0, 1).items() - flat(1, 0.1).items() == {("optimizer.params.lr", "1")}
    assert "0x" not in str(flat(0, 1))


keys = st.sampled_from(
    [*FULL, *FOREIGN_KEYS, *dataclasses.asdict(Pipeline()), "steps_per_print", "enabled", "stage", "type", "params", 3]
)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["auto", "false", "", "x", 10**400])
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2))


@seeded
@given(st.dictionaries(keys, values, max_size=2))
def test_any_dict_gives_settings_or_a_config_error(extra):
    with warnings.catch_warnings(action="ignore"):
        try:
            got = load_settings(FULL | extra, 2)
        except ConfigError:
            return
    assert got.batch.train_batch_size == got.batch.micro_batch_size * got.batch.micro_batches * 2
    assert all(isinstance(text, str) for text in got.as_dict().values())


@seeded
@given(st.integers(0, 330), st.integers(0, 40), st.text("{}[],:\"'/*#\\\n e9", max_size=3))
def test_any_damaged_file_gives_settings_or_a_config_error(tmp_path_factory, start, length, inserted):
    text = json.dumps(FULL, indent=1)
    with warnings.catch_warnings(action="ignore"):
        try:
            load_file(tmp_path_factory.getbasetemp(), text[:start] + inserted + text[start + length :])
        except ConfigError:
            return


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    text = ("// café\n" + json.dumps(FULL, indent=2)).replace("\n", newline)
    # By repr, since 0.0 must not come back as 0.
    assert repr(load_file(tmp_path, text.encode(encoding))) == repr(load_settings(FULL, 2))


@pytest.mark.parametrize("value", ['"a, b"  # or: a, b', "'a, b'", "\n'''\na, b\n'''"])
def test_quoted_text_may_hold_syntax(tmp_path, value):
    text = f"train_batch_size: 8\noptimizer: {{\ntype: {value}\n}}\n"
    assert load_file(tmp_path, text).optimizer == Choice("a, b", {})


def test_hjson(tmp_path):
    text = """
        train_batch_size: 8  # rows
        /* no braces, no quotes */
        optimizer: {
          type: SGD
          params: {"lr": 1e-1, momentum: 0.9,},
        },
    """
    assert load_file(tmp_path, text).optimizer == Choice("SGD", {"lr": 0.1, "momentum": 0.9})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("// nothing\n", "is empty"),
        ("[1]", "keys and values"),
        ('{"a": 1\n}, "b": 2}', "line 2: text follows the closing brace"),
        ("```json\n{}\n```", "line 1: .*where a key name was expected.*```json"),
        ('{"a": {"on": 1},\n"b": {"on": 1,\n// "on": 0,\n"on": 2},\n"c": {"on": 1}}', "line 4: 'on' is given twice"),
        ('{\n"fp16": {"enabled": False},\n"a": 1\n}', "line 2: .* has no quotes"),
        ("a: 1\nb: 2\nc 3\nd: 4\n", "line 3"),
        ("42", "keys and values"),
        ('{\n"a": 1,\n"a": 2\n}', "line 3: 'a' is given twice"),
        ('{\n"a" 1}', "line 2"),
        ('{\n"a": ,\n}', "line 2: a value is missing"),
        ('{\n"a": 1\n', "line 2: the file ends early"),
        ('{"a": 1}\n/* open', "line 2: the file ends early"),
        ('{\n"a": 1e999}', "line 2: this number is too large"),
        ('{\n"wandb": False, "gradient_clipping": 0\n}', "line 2: .* has no quotes"),
        ("{\nrun: first  # try\n}", "line 2: .* has no quotes"),
        ("pipeline:\n  use_reentrant: false\n", "has no quotes"),
        ("{\n“gradient_clipping”: 0}", "line 2: .*straight quotes"),
        ("{\n\u00a0gradient_clipping: 0}", "line 2: .*invisible"),
        (b"{\n// caf\xe9\n}", "line 2: .*Save it as UTF-8"),
        pytest.param("[" * 5000, "nested too deeply", id="deep"),
        pytest.param(" " * (MAX_BYTES + 1), "limit of 1 MiB", id="large"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, content, message):
    with pytest.raises(ConfigError, match=rf"job\.json.*{message}"):
        load_file(tmp_path, content)


def test_what_is_no_config_file(tmp_path):
    for config, message in [
        (tmp_path / "absent.json", "absent.json' does not exist"),
        (str(tmp_path), "cannot be read"),
        (json.dumps(FULL), "JSON text"),
        (None, "a dict or the path"),
    ]:
        with pytest.raises(ConfigError, match=message):
            load_settings(config, 1)
