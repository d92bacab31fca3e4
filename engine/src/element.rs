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
    /// This type's name at run time.
    const DTYPE: DType;
}

macro_rules! element_types {
    ($($variant:ident: $type:ident),*) => {
        /// An [`Element`] type, named at run time.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "lowercase")]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($type), "`")] $variant),*
        }

        impl DType {
            /// Every type.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The size of one element in bytes.
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => size_of::<$type>()),* }
            }

            /// How many elements fit in `bytes`. A division would be a dear part of a small call.
            #[inline]
            pub(crate) const fn count(self, bytes: usize) -> usize {
                bytes >> self.size().trailing_zeros()
            }

            /// The Rust name of the type.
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

/// How a reduction combines the ranks' values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap; for bools it is "or".
    Sum,
    /// The sum over the number of ranks. Integers never overflow and round toward zero. Bools are
    /// refused.
    Average,
    /// The product. Integers wrap; for bools it is "and".
    Product,
    /// The least value, or NaN if any rank has NaN.
    Min,
    /// The greatest value, or NaN if any rank has NaN.
    Max,
    /// Bitwise "and". Floats are refused.
    And,
    /// Bitwise "or". Floats are refused.
    Or,
    /// Bitwise "exclusive or". Floats are refused.
    Xor,
}

impl ReduceOp {
    /// Every operator.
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

    /// The operator's name in lower case.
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
