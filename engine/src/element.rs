//! Element types and reduction operators.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

mod sealed {
    pub trait Sealed: bytemuck::Zeroable {}
}

/// A type that collectives can carry: `f16`, `bf16`, `f32`, `f64`, `i8`, `u8`, `i16`, `u16`,
/// `i32`, `u32`, `i64`, `u64` or `bool`.
pub trait Element: sealed::Sealed + Copy + Default + Send + Sync + 'static {
    /// The [`DType`] that stands for this type at run time.
    const DTYPE: DType;
}

macro_rules! element_types {
    ($($variant:ident: $type:ident),*) => {
        /// The element type of a buffer as a run-time value, like `torch.dtype`. There is one for each [`Element`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "lowercase")]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("The element type `", stringify!($type), "`.")] $variant),*
        }

        impl DType {
            /// All element types.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Returns the size of one element in bytes.
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => size_of::<$type>()),* }
            }

            /// How many elements fit in `bytes`. A division would be a dear part of a small call.
            #[inline]
            pub(crate) const fn count(self, bytes: usize) -> usize {
                bytes >> self.size().trailing_zeros()
            }

            /// Returns the type's name in Rust, such as `"f32"`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => stringify!($type)),* }
            }
        }

        $(
            impl sealed::Sealed for $type {}
            impl Element for $type {
                const DTYPE: DType = DType::$variant;
            }
        )*
    };
}

element_types! {
    F16: f16, BF16: bf16, F32: f32, F64: f64,
    I8: i8, U8: u8, I32: i32, U32: u32, I64: i64, U64: u64,
    Bool: bool, I16: i16, U16: u16
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// How a reduction combines the ranks' values element by element, like `torch.distributed.ReduceOp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ReduceOp {
    /// Adds the values. Integers wrap on overflow, and for bools it is logical "or".
    Sum,
    /// Adds the values and divides by the number of ranks. Integers never overflow, and are rounded toward zero. A call
    /// on bools is refused.
    #[doc(alias = "AVG")]
    Average,
    /// Multiplies the values. Integers wrap on overflow, and for bools it is logical "and".
    Product,
    /// Takes the least value, or NaN if any rank has NaN.
    Min,
    /// Takes the greatest value, or NaN if any rank has NaN.
    Max,
    /// Takes the bitwise "and" of integers or bools. A call on floats is refused.
    #[doc(alias = "BAND")]
    And,
    /// Takes the bitwise "or" of integers or bools. A call on floats is refused.
    #[doc(alias = "BOR")]
    Or,
    /// Takes the bitwise "exclusive or" of integers or bools. A call on floats is refused.
    #[doc(alias = "BXOR")]
    Xor,
}

impl ReduceOp {
    /// All reduction operators.
    pub const ALL: &[Self] = &[
        Self::Sum,
        Self::Average,
        Self::Product,
        Self::Min,
        Self::Max,
        Self::And,
        Self::Or,
        Self::Xor,
    ];

    /// Returns the operator's name in lower case, such as `"sum"`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Average => "average",
            Self::Product => "product",
            Self::Min => "min",
            Self::Max => "max",
            Self::And => "and",
            Self::Or => "or",
            Self::Xor => "xor",
        }
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
