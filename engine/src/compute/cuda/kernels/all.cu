// Every kernel. scripts/make_ptx.py compiles this file, and the stand-in GPU runs it as C++.
// A file that is included for several types has `T` for the type, and `NAMED` adds it to a name.

#include "prelude.cu"

#include "fill.cu"
#include "log_sum_exp.cu"
#include "merge_softmax.cu"
#include "reduce.cu"
#include "sums.cu"

#define T float
#define NAMED(name) name##_f32
#include "attention.cu"
#include "cast.cu"
#include "cross_entropy.cu"
#include "optimizer.cu"
#include "rms_norm.cu"
#include "rows.cu"
#include "scale.cu"
#include "swiglu.cu"
#undef T
#undef NAMED

#define T bf16
#define NAMED(name) name##_bf16
#include "attention.cu"
#include "cast.cu"
#include "cross_entropy.cu"
#include "optimizer.cu"
#include "rms_norm.cu"
#include "rows.cu"
#include "scale.cu"
#include "swiglu.cu"
#undef T
#undef NAMED

// Weights may be stored as f16, but nothing computes in it.
#define T f16
#define NAMED(name) name##_f16
#include "cast.cu"
#include "optimizer.cu"
