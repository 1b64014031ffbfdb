"""Build a tiny model and its micro-batches for any Transformers class, by trying generic configs and inputs."""

import copy
import inspect
import itertools
import math
import re

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

MOST_PARAMETERS = 30_000_000
VOCAB, WIDTH, LABELS = 512, 64, 3
SHAPES = (2, 9), (2, 14), (3, 6), (2, 11)  # rows and tokens of each micro-batch

_DEPTH = r"(.*_)?(layers?|depth|num_blocks|num_self_attends_per_block)"
_NOT_DEPTH = r".*(feature|dense|shared|extract|window|conv|interleave|every|nextn|mtp|boundary|start|first|select).*"
_KV_HEADS = r".*(key_value_heads|kv_heads|num_query_groups)"
_SIZES = {  # the first pattern that matches sets a limit
    r".*vocab_size.*|num_hash_buckets|codebook_size|num_embeddings": VOCAB,
    r"qk_head_dim": 32,
    r".*(head_dim|head_size|dim_head)|d_kv|d_head|kv_channels|rotary_dim|.*_rank|.*_d_state|.*state_size": 16,
    _KV_HEADS: 2,
    r".*heads?": 4,
    r".*experts_per_tok|moe_k|moe_topk|top_k_experts": 2,
    r".*experts": 4,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers": 0,
    r"hidden_size_per_layer_input": 16,
    r".*(intermediate_size.*|ffn_dim|mlp_dim|expert_dim|ffn_hidden_size|feed_forward_size)|d_ff|dff|d_inner": 256,
    r".*(hidden_size|hidden_dim|embed_dim|embedding_size|emb_size|emb_dim|output_dim|proj_size|projection_dim)": WIDTH,
    r"d_model|d_latents|n_embd|dim|projection_size|projector_input_dim|adapter_(in|out)_dim|adapter_input_size": WIDTH,
    r"conv_channels|subsampling_conv_channels|base_channels|latent_channels|.*codevector_dim": 32,
    r"sliding_window|attention_window|num_query_tokens|num_latents|resampler_n_latents|mm_tokens_per_image": 4,
    r"chunk_size|.*(attention|encoder)_chunk_size|num_conv_pos_embeddings": 16,
    r"max_source_positions": 32,
    r"max_position_embeddings": 2048,
}
_OFF = r".*(drop|jitter|stochastic|noise).*|mask_(time|feature)_prob"
_SET = {
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "width_coefficient": 0.25,
    "depth_coefficient": 0.3,
    "apply_spec_augment": False,
    "ctc_zero_infinity": True,
    "default_language": "en_XX",
}
# Settings that must agree with each other in ways that their names do not show.
_SPECIAL = {
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "efficientnet": {"hidden_dim": 320},
    "emu3_vqgan": {"hidden_size": 128},
    "esmc": {"num_key_value_heads": 4},
    "florence_vision": {"embed_dim": [16, 32, 32, 64], "num_heads": [2] * 4, "num_groups": [2] * 4},
    "funnel": {"block_sizes": [1, 1], "block_repeats": [1, 1]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "num_layers": 2},
    "layoutlmv3": {"coordinate_size": 12, "shape_size": 8},
    "lilt": {"hidden_size": 96},
    "mobilebert": {"intra_bottleneck_size": 32, "embedding_size": 32},
    "mllama_vision_model": {"vision_output_dim": 2 * WIDTH, "intermediate_layers_indices": [0]},
    "perceiver": {"num_cross_attention_heads": 1},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "seamless_m4t_v2": {"speech_encoder_chunk_size": 16},
}
_IF_NONE = {
    "num_experts_per_tok": 2,
    "head_dim": 16,
    "num_key_value_heads": 4,
    "vocab_size": VOCAB,
    "vocabulary_map": {"<image>": VOCAB - 1},
}
_PAIRS = {"encoder-decoder": "bert", "vision-encoder-decoder": "vit", "speech-encoder-decoder": "wav2vec2"}


class Unbuildable(Exception):
    pass


def _shrunk(config, recipe, tokens):
    """Return the settings to change. `tokens` maps the special tokens of all sub-configs into the vocabulary."""
    depth, narrows, groups_heads = recipe
    settings, changes = config.to_dict(), {}
    is_pyramid = any(isinstance(settings.get(key), list | tuple) for key in ("depths", "depth", "hidden_sizes"))
    is_depth = {key for key in settings if re.fullmatch(_DEPTH, str(key)) and not re.fullmatch(_NOT_DEPTH, key)}
    depths = {settings[key] for key in is_depth if type(settings[key]) is int and settings[key] > depth}
    depths = set() if is_pyramid else depths
    for key, value in settings.items():
        limit = next((limit for pattern, limit in _SIZES.items() if re.fullmatch(pattern, key)), None)
        limit = limit if narrows or limit == VOCAB or key.endswith("experts") else None
        limit = 24 if is_pyramid and key == "embed_dim" else limit
        is_numbers = isinstance(value, list | tuple) and value and all(type(each) is int for each in value)
        if isinstance(
            inner := getattr(config, key, None) if isinstance(value, dict) else None, transformers.PreTrainedConfig
        ):
            changes[key] = _without_derived(value, inner) | _shrunk(inner, recipe, tokens)
        elif key in _SET:
            changes[key] = _SET[key]
        elif re.fullmatch(_OFF, key) and type(value) is float:
            changes[key] = 0.0
        elif re.fullmatch(r".*(token_ids?|token_index|_id)", key) and (type(value) is int or is_numbers):
            ids = [
                each if each < VOCAB - 64 else tokens.setdefault(each, VOCAB - 1 - len(tokens)) for each in _list(value)
            ]
            changes[key] = ids if is_numbers else ids[0]
        elif key in ("pad_token_id", "decoder_start_token_id", "eos_token_id") and value is None:
            changes[key] = 2 * (key == "eos_token_id")
        elif re.fullmatch(r"(image|audio)_token_(id|index)", key) and value is None:
            changes[key] = tokens.setdefault(key, VOCAB - 1 - len(tokens))
        elif value is None and key in _IF_NONE and narrows:
            changes[key] = _IF_NONE[key]
        elif value is None and key in ("vision_config", "text_config") and key in config.sub_configs:
            inner = config.sub_configs[key]()
            changes[key] = _without_derived(inner.to_dict(), inner) | _shrunk(inner, recipe, tokens)
        elif re.fullmatch(r".*_(feature|timestamp|boundary)_layer", key) and (type(value) is int or is_numbers):
            indices = [max(min(each, depth - 1), -depth) for each in _list(value)]
            changes[key] = indices if is_numbers else indices[0]
        elif key in is_depth and type(value) is int and not is_pyramid:
            changes[key] = min(value, depth)
        elif isinstance(value, list | tuple) and len(value) in depths:  # one entry for each layer
            changes[key] = list(itertools.islice(itertools.cycle(_distinct(value)), depth))
            changes[key] = [min(each, limit) for each in changes[key]] if is_numbers and limit else changes[key]
        elif is_numbers and re.search(r"layers?$|ind(ex|ic)es|_idxs|layer_ids", key) and depths:
            changes[key] = sorted({max(min(each, depth - 1), -depth) for each in value})
        elif is_numbers and key == "depths":
            changes[key] = [min(each, 2) for each in value]
        elif is_numbers and key in ("conv_dim", "tdnn_dim", "attention_window"):
            changes[key] = [min(each, 32) for each in value]
        elif key == "image_grid_pinpoints":
            changes[key] = [[4 * config.vision_config.patch_size] * 2]
        elif key == "image_size" and type(value) is int and narrows:
            patch = settings.get("patch_size")
            changes[key] = min(value, 128 if is_pyramid else 4 * patch if type(patch) is int else 64)
        elif type(value) is int and limit is not None:
            changes[key] = min(value, 4 if re.fullmatch(_KV_HEADS, key) and not groups_heads else limit)
            changes[key] -= changes[key] == 3 and "head" in key  # the width is a power of two
        elif key == "rope_parameters" and isinstance(value, dict) and narrows:
            half = int(8 * value.get("partial_rotary_factor", settings.get("partial_rotary_factor") or 1))
            takes_sections = "mrope_section" in (*value, *getattr(config, "ignore_keys_at_rope_validation", ()))
            if takes_sections and "rope_theta" in value:
                changes[key] = value | {"mrope_section": [half - 2 * (half // 3), half // 3, half // 3]}
    if "qk_rope_head_dim" in settings and "num_key_value_heads" in changes:
        changes["num_key_value_heads"] = changes["num_attention_heads"]
    changes |= _SPECIAL.get(config.model_type, {})
    return {key: value for key, value in changes.items() if _is_settable(config, key)}


def _list(value):
    return value if isinstance(value, list | tuple) else [value]


def _distinct(values):
    return [each for at, each in enumerate(values) if each not in values[:at]]


def _is_settable(config, key):
    return not isinstance(getattr(type(config), key, None), property)


def _without_derived(settings, config):
    derived = "out_features", "out_indices", "stage_names", "per_layer_config"
    return {key: value for key, value in settings.items() if key not in derived and _is_settable(config, key)}


def _config(model_type, recipe):
    kind = transformers.CONFIG_MAPPING[model_type]
    if model_type in _PAIRS:
        parts = [_config(name, recipe) for name in (_PAIRS[model_type], "bert")]
        return kind.from_encoder_decoder_configs(*parts, pad_token_id=0, decoder_start_token_id=1)
    return kind(**_shrunk(kind(), recipe, {}))


def _model(model_class, model_type, task, recipe):
    config = _config(model_type, recipe)
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0
    if "classification" in task:
        config.num_labels = LABELS
    with torch.device("meta"):
        size = sum(each.numel() for each in model_class(copy.deepcopy(config)).parameters())
    if size > MOST_PARAMETERS:
        raise Unbuildable(f"{size:,} parameters")
    torch.manual_seed(0)
    model = model_class(config).float().train()
    for part in model.modules():
        if isinstance(part, nn.modules.dropout._DropoutNd):
            part.p = 0.0
    with torch.no_grad():  # a gate that starts at zero would hide the gradients behind it
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter += 0.02 * torch.randn_like(parameter)
    return model


def _setting(config, names, default=None, within=()):
    """Return the first of these settings, from the sub-configs named in `within` or from the config itself."""
    owners = [getattr(config, name, None) for name in within] + [config]
    found = (getattr(owner, name, None) for owner in owners for name in names.split())
    return next((_list(value)[0] for value in found if isinstance(value, int | list | tuple)), default)


def _images(config, rows, length):
    """Yield the forms in which models take images."""
    towers = "vision_config", "encoder", "encoder_config", "vit_config"
    patch, channels = _setting(config, "patch_size", 16, towers), _setting(config, "num_channels", 3, towers)
    size, time = _setting(config, "image_size", 4 * patch, towers), _setting(config, "temporal_patch_size", 1, towers)
    size, merge = min(size, 256), _setting(config, "spatial_merge_size pooling_kernel_size", 2, towers)
    high, wide = 2 * merge, merge * (2 + length % 2)
    count, ones = high * wide, torch.ones(rows, 1, dtype=torch.long)
    grid, image = ones * torch.tensor([1, high, wide]), torch.randn(rows, channels, size, size)
    patches, tiles = torch.randn(rows, count, channels * patch**2), torch.stack([image, -image], 1)
    yield {"pixel_values": torch.randn(rows * count, channels * time * patch**2), "image_grid_thw": grid}
    yield {"pixel_values": patches.view(-1, channels, patch, patch), "image_grid_thw": grid}
    yield {"pixel_values": patches.view(1, -1, channels, patch, patch), "image_grid_thw": grid}
    yield {"pixel_values": patches.flatten(0, 1), "image_grid_thw": grid, "image_merge_sizes": ones[:, 0] * merge}
    yield {"pixel_values": patches.flatten(0, 1), "grid_thws": grid}
    yield {"pixel_values": patches, "spatial_shapes": grid[:, 1:], "pixel_attention_mask": ones.repeat(1, count)}
    positions = torch.cartesian_prod(torch.arange(wide), torch.arange(high)).repeat(rows, 1, 1)
    yield {"pixel_values": patches, "image_position_ids": positions}
    places = positions.float() + 1
    yield {"flattened_patches": torch.cat([places, patches.new_empty(rows, count, WIDTH).normal_()], 2)}
    yield {"image_patches": patches}
    yield {"pixel_values": image}
    yield {"inputs": image}
    yield {"pixel_values_images": image}
    yield {"pixel_values": image, "high_res_pixel_values": image}
    yield {"pixel_values": image[:, None]}
    yield {"pixel_values": image, "bbox": torch.rand(rows, length, 4)}
    yield {"pixel_values": image, "image_sizes": ones.repeat(1, 2) * size}
    yield {"pixel_values": tiles, "image_sizes": ones.repeat(1, 2) * size // 2}
    yield {"pixel_values": image[:, None], "image_attention_mask": None}
    mask = torch.ones(rows, 1, 4, dtype=torch.long)
    yield {"pixel_values": tiles.repeat(1, 2, 1, 1, 1)[:, None], "aspect_ratio_ids": ones, "aspect_ratio_mask": mask}
    yield {"pixel_values": torch.randn(rows, channels, 64, 64)}


def _sounds(config, rows, length):
    """Yield the forms in which models take audio."""
    towers = "audio_config", "encoder_config", "encoder"
    names = "num_mel_bins input_feat_per_channel feature_projection_input_dim input_dim input_feat_size feature_size"
    bins, fixed = _setting(config, names, 80, towers), 2 * _setting(config, "max_source_positions", 32, towers)
    forms = [
        ("input_values", (rows, 320 * length), 1),
        ("input_values", (rows, 1, 3200 * length), 2),
        ("input_values", (rows, _setting(config, "max_length", 8), bins), 1),
        ("inputs", (rows, 320 * length), 1),
        ("input_features", (rows, 8 * length, bins), 1),
        ("input_features", (rows, bins, 8 * length), 2),
        ("input_features", (rows, bins, fixed), 2),
        ("input_features", (rows, bins, 100), 2),
        ("input_features", (rows, length, WIDTH), 1),
    ]
    for name, shape, time in forms:
        mask = torch.ones(rows, shape[time], dtype=torch.long)
        padded = mask.clone()
        padded[1:, -shape[time] // 8 :] = 0
        for mask_name in ("input_features_mask", "feature_attention_mask", "padding_mask", "attention_mask", None):
            masks = {mask_name: padded if mask_name == "attention_mask" else mask} if mask_name else {}
            yield {name: torch.randn(shape)} | masks


def _text(config, rows, length):
    yield {}
    yield {"decoder_input_ids": torch.randint(3, 20, (rows, length // 3 + 1))}
    yield {"bbox": torch.zeros(rows, length, 4, dtype=torch.long)}


def _batch(model, task, forms, form, slots, rows, length):
    """Return a micro-batch with the inputs number `form`, whose rows have `slots` tokens that stand for them."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    media = next(itertools.islice(forms(config, rows, length), form, None))
    if not media.keys() <= takes.keys():
        return None
    special = _setting(
        config, "audio_token_id audio_token_index" if forms is _sounds else "image_token_id image_token_index"
    )
    ids = torch.randint(40, 90, (rows, slots + length))
    ids[:, -3] = _setting(config, "eos_token_id", 2)  # some heads read the state at this token
    mask, is_slot = torch.ones_like(ids), torch.zeros_like(ids)
    ids[1:, -2:], mask[1:, -2:] = max(_setting(config, "pad_token_id", 0, ["text_config"]), 0), 0
    ids[:, 1 : 1 + slots], is_slot[:, 1 : 1 + slots] = special or 3, 1
    batch = dict(media)
    is_prompted = forms is _text or task == "image-text-to-text" or special is not None
    if is_prompted and (name := next((name for name in ("input_ids", "inputs") if name in takes), None)):
        if "attention_mask" in media:
            return None
        batch |= {name: ids, "attention_mask": mask}
        optional = {"mm_token_type_ids": is_slot, "qformer_input_ids": ids.clamp(max=90)}
        optional |= {"image_embeds_position_mask": is_slot} | ({"token_type_ids": is_slot} if slots else {})
        batch |= {key: value for key, value in optional.items() if key in takes and forms is not _text}
        batch |= {"image_attention_mask": mask[..., None]} if "image_attention_mask" in media else {}
    if "classification" in task:
        return batch | {"labels": torch.randint(LABELS, (rows,))}
    if "input_ids" in batch and not config.is_encoder_decoder:
        return batch | {"labels": ids.masked_fill((mask == 0) | (is_slot == 1), -100)}
    labels = torch.randint(3, 20, (rows, length // 3 + 1))
    labels[1:, -1] = -100
    return batch | {"labels": labels}


def _working_batch(model, task, forms, form, shape, errors):
    """Find the number of placeholder tokens. A model that needs another usually says so in its error."""
    names = "image_token_id image_token_index audio_token_id audio_token_index latent_query_num"
    has_slots = forms is not _text and _setting(model.config, names) is not None
    pending, tried = [4 if has_slots else 0], set()
    while pending and len(tried) < 6:
        if (slots := pending.pop(0)) in tried:
            continue
        tried.add(slots)
        if (batch := _batch(model, task, forms, form, slots, *shape)) is None:
            return None
        calls = []
        try:
            with torch.no_grad(), register_module_forward_hook(lambda *_, calls=calls: calls.append(None)):
                if math.isfinite(model(**copy.deepcopy(batch)).loss):
                    return batch
            errors.append((len(calls), "the loss is not finite"))
        except Exception as error:
            errors.append((len(calls), f"{type(error).__name__}: {error}"))
            if has_slots and re.search("token|placeholder|shape mismatch|mask", str(error), re.IGNORECASE):
                numbers = [int(each) for each in reversed(re.findall(r"\d+", str(error)))]
                shares = (divmod(number, shape[0] * width) for width in (1, WIDTH) for number in numbers)
                pending += [share for share, rest in shares if not rest and 0 < share <= 1500] + [1, 16]
    return None


def _batches(model, task, errors):
    takes = inspect.signature(model.forward).parameters
    has_images = any(name.startswith(("pixel_values", "flattened_patches", "image_patches")) for name in takes)
    has_sounds = bool(takes.keys() & {"input_features", "input_values"})
    if task == "sequence-classification" or not (has_images or has_sounds or "inputs" in takes):
        forms = _text
    else:
        forms = _images if task.startswith("image") or (has_images and not has_sounds) else _sounds
    for form in range(len(list(forms(model.config, 1, 4)))):
        found = (_working_batch(model, task, forms, form, shape, errors) for shape in SHAPES)
        if len(batches := list(itertools.takewhile(bool, found))) == len(SHAPES):
            return batches
    raise Unbuildable(max(errors)[1] if errors else "no known form of input")  # of the pass that got furthest


def build(model_class, model_type, task):
    """Return a model and micro-batches of different shapes on which its forward pass works."""
    errors = []
    for recipe in ((2, True, True), (4, True, False), (2, False, True)):
        try:
            model = _model(model_class, model_type, task, recipe)
            return model, _batches(copy.deepcopy(model), task, [])  # a forward pass may change the model
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error}".removeprefix("Unbuildable: "))
    raise Unbuildable(errors[0])
