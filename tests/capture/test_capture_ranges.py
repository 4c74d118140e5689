import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.profiler import profile, record_function

import capture

LAYER = ["module/layer/layers.{0}", "module/norm/layers.{0}.norm", "module/mlp/layers.{0}.mlp"]
ALL_RANGES = [*(name.format(index) for index in (0, 1) for name in LAYER), "module/head/head"]


def ranges_of(model, work, **options):
    """The ranges in order, after checking that each one closed before the work ended."""
    with profile() as profiler, capture.module_ranges(model, **options):
        work()
        with record_function("after"):
            pass
    events = sorted(profiler.events(), key=lambda event: event.time_range.start)
    assert next(event for event in events if event.name == "after").cpu_parent is None
    return [event.name for event in events if event.name.startswith("module/")]


def test_each_call_gets_a_range(net, x):
    assert ranges_of(net, lambda: net(x)) == ALL_RANGES


def test_a_function_chooses_the_categories(net, x):
    def categorize(path, module):
        return "act" if isinstance(module, nn.GELU) and path.startswith("layers.1") else None

    assert ranges_of(net, lambda: net(x), categorize=categorize) == ["module/act/layers.1.mlp.1"]


def test_a_category_that_would_break_the_name_is_refused(net):
    with pytest.raises(ValueError, match="the category of head is 'a/b'"):
        ranges_of(net, list, categorize=lambda path, _: "a/b" if path == "head" else "fine")


def test_outputs_and_gradients_are_unchanged(net, x):
    def outcome():
        output = net(x)
        return output, torch.autograd.grad(output.square().sum(), net.parameters())

    expected = outcome()
    with profile(), capture.module_ranges(net):
        torch.testing.assert_close(outcome(), expected, rtol=0, atol=0)


def test_ranges_close_when_a_module_raises(net):
    def work():
        with pytest.raises(RuntimeError):
            net(torch.ones(3, 5))

    assert ranges_of(net, work) == ALL_RANGES[:2]


def test_ranges_close_when_checkpointing_stops_its_rerun_early(net, x):
    net.layers[1] = checkpoint_wrapper(net.layers[1])
    assert ranges_of(net, lambda: net(x).sum().backward()) == ALL_RANGES + ALL_RANGES[3:6]


def test_hooking_twice_gives_one_range(net, x):
    def work():
        with capture.module_ranges(net):
            net(x)
        net(x)

    assert ranges_of(net, work) == ALL_RANGES * 2


def test_what_is_saved_or_copied_meanwhile_is_as_without_ranges(net, x):
    net.layers[1].compile(backend="eager")
    plain, saved, copies = pickle.dumps(net), [], []
    assert (
        ranges_of(net, lambda: (saved.append(pickle.dumps(net)), copies.append(copy.deepcopy(net)), copies[0](x))) == []
    )
    assert saved == [plain]
    torch.testing.assert_close(torch.jit.script(copies[0])(x), net(x))


def test_the_jobs_own_hooks_are_inside_the_range(net, x):
    net.head.register_forward_pre_hook(lambda *_: (x.sin(), None)[1])
    net.head.register_forward_hook(lambda *_: (x.cos(), None)[1])
    with profile() as profiler, capture.module_ranges(net):
        net(x)
    parents = [event.cpu_parent.name for event in profiler.events() if event.name in ("aten::sin", "aten::cos")]
    assert parents == ["module/head/head"] * 2


def test_ddp_leaves_paths_clean(net, x, tmp_path):
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(net)
        assert ranges_of(wrapped, lambda: wrapped(x)) == ALL_RANGES
    finally:
        dist.destroy_process_group()


def test_a_models_own_attribute_named_module_stays_in_the_path(net, x):
    outer = nn.ModuleDict({"module": net})
    assert ranges_of(outer, lambda: net(x))[0] == "module/layer/module.layers.0"


def test_peft_leaves_paths_clean():
    peft = pytest.importorskip("peft")
    model = nn.Sequential()
    model.add_module("attn", nn.Sequential(nn.Linear(8, 8)))
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["attn.0"]))
    assert ranges_of(model, lambda: model(torch.ones(1, 8))) == [
        "module/attention/attn",
        "module/lora/attn.0.lora_A.default",
        "module/lora/attn.0.lora_B.default",
    ]


def test_torchs_fused_inference_path_stays_on():
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, batch_first=True)).eval()
    with profile() as profiler, capture.module_ranges(model), torch.no_grad():
        model(torch.ones(1, 3, 8))
    assert "aten::_transformer_encoder_layer_fwd" in {event.name for event in profiler.events()}


def of_class(name, **children):
    module = type(name, (nn.Module,), {})()
    for child_name, child in children.items():
        module.add_module(child_name, child)
    return module


LINEAR = nn.Linear(8, 8)
BLOCKS = nn.ModuleList([of_class("SwinBlock", fc=LINEAR)])


@pytest.mark.parametrize(
    ("path", "module", "category"),
    [
        ("model.layers.3", of_class("Qwen3MoeDecoderLayer", fc=LINEAR), "layer"),
        ("transformer.resblocks.0", of_class("ResidualAttentionBlock", fc=LINEAR), "layer"),
        ("layer2.1", of_class("Bottleneck", fc=LINEAR), "layer"),
        ("encoder.layers.encoder_layer_3", of_class("EncoderBlock", fc=LINEAR), "layer"),
        ("block.0", of_class("T5Block", layer=nn.ModuleList([of_class("T5LayerFF", fc=LINEAR)])), "layer"),
        ("layers.0", nn.Sequential(LINEAR, nn.ReLU()), "layer"),
        ("layers.0", of_class("SwinStage", blocks=BLOCKS), None),
        ("layers.0.layer.1", of_class("ResNetConvLayer", fc=LINEAR), None),
        ("layers.0.layer.2", of_class("RegNetSELayer", fc=LINEAR), None),
        ("layer.0.ffn.1", of_class("FFNLayer", fc=LINEAR), "mlp"),
        ("layers.0.input_layernorm", of_class("NemotronLayerNorm1P"), "norm"),
        ("layers.0.downsample.0", nn.Sequential(LINEAR), None),
        ("layers.0.mlp.0", LINEAR, None),
        ("layers.0.mixer", nn.MultiheadAttention(8, 2), "attention"),
        ("layers.0.mlp", of_class("MixtralSparseMoeBlock"), "mlp"),
        ("layers.0.bn1", nn.BatchNorm2d(8), "norm"),
        ("model.hc_head.input_norm", of_class("DeepseekV4UnweightedRMSNorm"), "norm"),
        ("model.rotary_emb", of_class("LlamaRotaryEmbedding"), "embedding"),
        ("layers.0.mlp.gate", of_class("DeepseekV3TopkRouter"), "router"),
        ("layers.0.mlp.gate", nn.Linear(8, 4), "router"),
        ("layers.0.mlp.gate", nn.Linear(8, 32), None),
        ("layers.0.mlp.experts.7", of_class("Qwen2MoeMLP", fc=LINEAR), "experts"),
        ("layers.0.mlp.experts", nn.ModuleList(), None),
        ("layers.0.mlp.shared_experts", of_class("DeepseekV4MLP"), "shared_expert"),
        ("layers.0.self_attn.q_proj.lora_A.default", LINEAR, "lora"),
        ("lm_head", LINEAR, "head"),
        ("fc", LINEAR, "head"),
        ("layers.0.mlp.fc", LINEAR, None),
        ("layers.0.attn_hc", of_class("DeepseekV4HyperConnection"), "mhc"),
        ("layers.0.self_attn.compressor", of_class("DeepseekV4CSACompressor"), "compressor"),
        ("layers.0.self_attn.compressor.indexer", of_class("DeepseekV4Indexer"), "indexer"),
        ("layers.0.self_attn.o_a_proj", LINEAR, "grouped_output_a"),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else None,
)
def test_default_categories(path, module, category):
    assert capture.default_category(path, module) == category


def test_deepspeeds_engine_adds_nothing_to_paths_and_its_emptied_parameters_count_whole(tmp_path, read, x):
    engine = type("DeepSpeedEngine", (nn.Module,), {"__module__": "deepspeed.runtime.engine"})()
    engine.module = nn.ModuleDict({"head": nn.Linear(8, 4, bias=False)})
    engine.module.sharded = nn.Parameter(torch.empty(0))
    engine.module.sharded.ds_numel = 100
    trace = read(capture.trace(lambda: engine.module.head(x), tmp_path, model=engine))
    assert (trace.names("module/"), trace.facts["parameters"]) == (["module/head/head"], 8 * 4 + 100)
