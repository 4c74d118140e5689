"""Short names say what a kernel does, and labels tell those apart that share one."""

import polars as pl
import pytest

from analyze.names.kernel_names import short_name
from analyze.names.mangled import outline
from analyze.render.kernel_labels import distinct_labels

FOREACH = "void at::native::multi_tensor_apply_kernel<at::native::TensorListMetadata<2>, at::native::{}>(int)"
GROUPED = (
    "_ZN7cutlass13device_kernelIN2at4cuda6detail25enable_3x_kernel_for_sm9xINS_4gemm6kernel13GemmUniversalI"
    "NS5_17GroupProblemShapeIiEEN4cute5tupleIJNS9_1CILi{}EEENSG_ILi256EEENSG_ILi64EEEEEENS_10bfloat16_tE"
    "LNS_15FloatRoundStyleE2EEEEEEEvNT_6ParamsE"
)


@pytest.mark.parametrize(
    ("name", "short"),
    [
        (GROUPED.format(128), "grouped_GemmUniversal"),
        (
            "void cutlass::device_kernel<at::enable_3x_kernel_for_sm9x<cutlass::gemm::kernel::GemmUniversal<"
            "cutlass::gemm::GroupProblemShape<int> > > >(Params)",
            "grouped_GemmUniversal",
        ),
        (
            "_ZN17cutlass__5x_cudnn6KernelINS_4conv6kernel23ImplicitGemmConvolutionINS4_19Conv2dWgradIteratorI"
            "NS_11MatrixShapeILi128ELi16EEEEEEEEEvNT_6ParamsE",
            "wgrad_ImplicitGemmConvolution",
        ),
        ("void cutlass_cudnn::Kernel<cutlass_cudnn::reduction::kernel::ReduceSplitK<float> >(P)", "ReduceSplitK"),
        ("void cutlass::device_kernel<flash::enable_sm90<flash::FlashAttnFwdSm90<T> > >(P)", "FlashAttnFwdSm90"),
        ("_ZN7ck_tile6kentryILi1ENS_12Rmsnorm2dFwdIDF16bfEEEEvv", "Rmsnorm2dFwd"),
        ("void ck_tile::kentry<2, ck_tile::MoeSortingKernel<int> >(int)", "MoeSortingKernel"),
        ("void rocprim::trampoline_kernel<rocprim::default_config, rocprim::scan_impl<long> >(long)", "scan_impl"),
        ("void cublasLt::epilogue::impl::globalKernel<8, float, true>(int, float*)", "epilogue_globalKernel"),
        ("__nv_static_32__ab_10_one_cu_cd__ZN12_GLOBAL__N_113oneRankReduceIfEEvPv", "oneRankReduce"),
        (FOREACH.format("UnaryOpFunctor<float, 2>, at::native::Sqrt<float> "), "multi_tensor_apply<Sqrt>"),
        (FOREACH.format("BinaryOpScalarFunctor<c10::Half>, std::divides<float> "), "multi_tensor_apply<divides>"),
        (FOREACH.format("PointwiseOpScalarFunctor<float>, std::divides<float> "), "multi_tensor_apply<addcdiv>"),
        (FOREACH.format("FusedAdamMathFunctor<float>, Mode"), "multi_tensor_apply<FusedAdamMathFunctor>"),
        (
            "void elementwise_kernel<128, gpu_kernel_impl<at::batch_norm_update(at::Tensor const&)::{lambda()#1}> >()",
            "elementwise<batch_norm_update>",
        ),
        ("_ZN2at6native29vectorized_elementwise_kernelILi4ENS0_11FillFunctorIfEEEEvi", "elementwise<FillFunctor>"),
        ("void kernel(Settings)", "kernel"),
        ("triton_poi_fused_add_mul_3", "triton_poi_fused_add_mul_3"),
        ("_Z999", "_Z999"),
        (
            "void at::native::vectorized_elementwise_kernel<4, at::native::FillFunctor<float>>(int)",
            "elementwise<FillFunctor>",
        ),
        ("void at::native::(anonymous namespace)::cunn_SoftMaxForward<8, float>(float*)", "cunn_SoftMaxForward"),
        ("void cutlass::Kernel2<cutlass_80_simt_sgemm_align1>(Params)", "cutlass_80_simt_sgemm_align1"),
        ("_ZN4vllm15rms_norm_kernelIfEEvPT_", "rms_norm_kernel"),
        ("Memcpy HtoD (Pinned -> Device)", "Memcpy HtoD (Pinned -> Device)"),
    ],
)
def test_a_short_name_says_what_the_kernel_does(name, short):
    assert short_name(name) == short


def test_the_digits_of_values_and_references_are_no_lengths():
    # lib::run<128, (lib::Mode)7, lib::Tile<__bf16>, (lib::Mode)1, lib::Last>, as c++filt has it.
    mangled = "3lib3runILi128ELNS_4ModeE7ENS_4TileIDF16bEELS1_1ENS_4LastEEEvv"
    assert outline(mangled) == "lib::run<128, Mode, Tile, bfloat16_t, Last>"


def labels(*names):
    kernels = pl.DataFrame({"name": names, "kernel": list(map(short_name, names))})
    return kernels.select(distinct_labels(kernels))["kernel"].to_list()


def test_namesakes_go_by_type_and_then_by_variant():
    forms = ("vectorized_elementwise_kernel<4, {}>", "elementwise_kernel<128, 2, {}>")
    names = [form.format("MulFunctor<c10::BFloat16> ") for form in forms] + [forms[0].format("MulFunctor<float> ")]
    marks = [text.removeprefix("elementwise<MulFunctor> ") for text in labels(*names)]
    assert marks == ["[bf16 vectorized]", "[bf16 strided]", "[fp32]"]


def test_mangled_namesakes_go_by_their_tiles():
    assert labels(GROUPED.format(128), GROUPED.format(64)) == [
        "grouped_GemmUniversal [128x256x64]",
        "grouped_GemmUniversal [64x256x64]",
    ]


def test_what_no_word_tells_apart_is_numbered():
    assert labels("scan<false>", "scan<true>", "sort<true>") == ["scan [#1]", "scan [#2]", "sort"]


@pytest.mark.parametrize("start", ["", "_ZN", "__nv_static_", "kernel<", "elementwise_kernel<", "std::enable_if<"])
@pytest.mark.parametrize("piece", ["a_", "1", "a::", "S", "Li1", "_Z", ">::type ", "Functor"])
def test_a_runaway_name_gets_a_short_label(start, piece):
    name = start + piece * 50_000
    first, second = labels(f"{name} 1", f"{name} 2")
    assert first != second and len(first) < 130
