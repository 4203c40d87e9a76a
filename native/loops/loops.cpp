// Compiled once for each instruction set, which KERNELSERVE_LOOPS names. Nothing here may use an
// inline function of the standard library: the linker could hand this copy of it to other code.
#include "loops/loops.h"

#include "loops/adam.h"
#include "loops/attention.h"
#include "loops/bytes.h"
#include "loops/elementwise.h"
#include "loops/formulas.h"
#include "loops/gates.h"
#include "loops/norms.h"
#include "loops/products.h"
#include "loops/quantize.h"
#include "loops/reductions.h"
#include "loops/rows.h"
#include "loops/tiles.h"
#include "loops/windows.h"

#define KERNELSERVE_QUOTE(name) #name
#define KERNELSERVE_NAME(name) KERNELSERVE_QUOTE(name)

namespace kernelserve {

extern const Loops KERNELSERVE_LOOPS = {KERNELSERVE_NAME(KERNELSERVE_LOOPS),
                                        {convert, apply, shuffle, real_reduction, find},
                                        {convert_integers, apply, shuffle, integer_reduction, find},
                                        &kWindowLoops,
                                        &kGateLoops,
                                        &kByteLoops,
                                        convert,
                                        unary,
                                        binary,
                                        axpy,
                                        adam,
                                        row_product,
                                        finish_tile,
                                        dequantize_tile,
                                        sum_rows,
                                        softmax,
                                        layer_norm,
                                        layer_norm_grad,
                                        attend,
                                        deviations,
                                        normalize,
                                        extremes,
                                        quantize};

}  // namespace kernelserve
