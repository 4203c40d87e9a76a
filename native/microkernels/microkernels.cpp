// Compiled once for each instruction set, which KERNELSERVE_TARGET names. Nothing here may use an
// inline function of the standard library: the linker could hand this copy of it to other code.
#include "microkernels/microkernels.h"

#include "microkernels/adam.h"
#include "microkernels/attention.h"
#include "microkernels/attention_lone.h"
#include "microkernels/block_gemm.h"
#include "microkernels/dot_gemm.h"
#include "microkernels/elementwise.h"
#include "microkernels/formulas.h"
#include "microkernels/gates.h"
#include "microkernels/gemm.h"
#include "microkernels/norms.h"
#include "microkernels/quantize.h"
#include "microkernels/reductions.h"
#include "microkernels/rows.h"
#include "microkernels/tiles.h"
#include "microkernels/windows.h"

#define KERNELSERVE_QUOTE(name) #name
#define KERNELSERVE_NAME(name) KERNELSERVE_QUOTE(name)

namespace kernelserve {

extern const Microkernels KERNELSERVE_TARGET = {
    KERNELSERVE_NAME(KERNELSERVE_TARGET),
    {convert, apply, shuffle, real_reduction, find},
    {convert_doubles, apply, shuffle, double_reduction, find},
    {convert_integers, apply, shuffle, integer_reduction, find},
    &kWindowMicrokernels,
    &kGateMicrokernels,
    &kDotMicrokernels,
    &kBlockMicrokernels,
    convert,
    unary,
    binary,
    axpy,
    adam,
    gemm,
    finish_tile,
    dequantize_tile,
    sum_rows,
    softmax,
    layer_norm,
    layer_norm_grad,
    attend,
    attend_lone,
    deviations,
    normalize,
    extremes,
    quantize};

}  // namespace kernelserve
