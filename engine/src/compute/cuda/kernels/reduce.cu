// The reductions of collectives, with the bits of the host's in engine/src/kernel/reduce.rs.

// As `operator_code` in reduce.rs numbers them.
enum { SUM, PRODUCT, MIN, MAX, AND, OR, XOR };

// A NaN wins a minimum and a maximum, and a tie goes to the left.
template <class A> __device__ inline A combine_floats(u64 op, A left, A right) {
    if (op == SUM || op == PRODUCT) {
        return op == SUM ? left + right : left * right;
    }
    return (op == MIN ? right < left : right > left) || right != right ? right : left;
}

__device__ inline float combine(u64 op, float left, float right) { return combine_floats(op, left, right); }

__device__ inline double combine(u64 op, double left, double right) { return combine_floats(op, left, right); }

// A product keeps only its low 64 bits, which is all that an element has.
template <class A> __device__ inline A combine(u64 op, A left, A right) {
    switch (op) {
    case SUM: return left + right;
    case PRODUCT: return (A)((u64)left * (u64)right);
    case MIN: return right < left ? right : left;
    case MAX: return right > left ? right : left;
    case AND: return left & right;
    case OR: return left | right;
    default: return left ^ right;
    }
}

// Every NaN becomes the same one.
__device__ inline float canonical(float value) { return value != value ? __uint_as_float(0x7fc00000) : value; }

__device__ inline double canonical(double value) {
    return value != value ? __longlong_as_double(0x7ff8000000000000) : value;
}

template <class A> __device__ inline A canonical(A value) { return value; }

template <class A, class E> __device__ inline A widened(const E* from) { return *from; }
template <> __device__ inline float widened<float, bf16>(const bf16* from) { return load(from); }
template <> __device__ inline float widened<float, f16>(const f16* from) { return load(from); }

template <class E, class A> __device__ inline void narrow_to(E* to, A value) { *to = (E)value; }
__device__ inline void narrow_to(bf16* to, float value) { store(to, value); }
__device__ inline void narrow_to(f16* to, float value) { store(to, value); }

// Reduces the first `count` of eight operands as a pairwise tree. They and the target hold elements of
// type E, or else accumulators of type A. The target may be one of the operands.
#define REDUCE(name, E, A)                                                                                  \
    KERNEL reduce_##name(char* target, const char* a, const char* b, const char* c, const char* d,          \
                         const char* e, const char* f, const char* g, const char* h, u64 count, u64 len,    \
                         u64 op, u64 reads_elements, u64 writes_elements, u64 divisor) {                    \
        FOR_THREADS(i, len) {                                                                               \
            auto one = [&](const char* operand) {                                                           \
                return reads_elements ? widened<A>((const E*)operand + i) : ((const A*)operand)[i];         \
            };                                                                                              \
            auto two = [&](const char* left, const char* right, u64 first) {                                \
                return count > first + 1 ? combine(op, one(left), one(right)) : one(left);                  \
            };                                                                                              \
            A value = count > 2 ? combine(op, two(a, b, 0), two(c, d, 2)) : two(a, b, 0);                   \
            if (count > 4) {                                                                                \
                value = combine(op, value, count > 6 ? combine(op, two(e, f, 4), two(g, h, 6)) : two(e, f, 4)); \
            }                                                                                               \
            value = canonical(divisor ? value / (A)divisor : value);                                        \
            if (writes_elements) {                                                                          \
                narrow_to((E*)target + i, value);                                                           \
            } else {                                                                                        \
                ((A*)target)[i] = value;                                                                    \
            }                                                                                               \
        }                                                                                                   \
    }

REDUCE(f16, f16, float)
REDUCE(bf16, bf16, float)
REDUCE(f32, float, float)
REDUCE(f64, double, double)
REDUCE(i8, signed char, int)
REDUCE(u8, unsigned char, int)
REDUCE(i16, short, int)
REDUCE(u16, unsigned short, u32)
REDUCE(i32, int, long long)
REDUCE(u32, u32, long long)
REDUCE(i64, long long, __int128)
REDUCE(u64, u64, __int128)
