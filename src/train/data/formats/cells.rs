//! The columns that Arrow's own JSON writer would give another meaning.

use std::borrow::Cow;

use arrow_array::Array;
use arrow_array::cast::AsArray;
use arrow_json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder};
use arrow_schema::{ArrowError, DataType, FieldRef};

/// It would quote the `Json` feature of `datasets`, and spell bytes in hexadecimal.
#[derive(Debug)]
pub(super) struct Cells;

/// The JSON of each cell.
struct Texts<'a>(Vec<Cow<'a, str>>);

impl Encoder for Texts<'_> {
    fn encode(&mut self, index: usize, out: &mut Vec<u8>) {
        // JSON has line ends only between its tokens.
        out.extend(self.0[index].bytes().filter(|it| !matches!(it, b'\n' | b'\r')));
    }
}

fn cells(array: &dyn Array) -> Option<Vec<Option<&[u8]>>> {
    Some(match array.data_type() {
        DataType::Utf8 => array.as_string::<i32>().iter().map(|it| it.map(str::as_bytes)).collect(),
        DataType::LargeUtf8 => {
            array.as_string::<i64>().iter().map(|it| it.map(str::as_bytes)).collect()
        }
        DataType::Utf8View => {
            array.as_string_view().iter().map(|it| it.map(str::as_bytes)).collect()
        }
        DataType::Binary => array.as_binary::<i32>().iter().collect(),
        DataType::LargeBinary => array.as_binary::<i64>().iter().collect(),
        DataType::BinaryView => array.as_binary_view().iter().collect(),
        _ => return None,
    })
}

impl EncoderFactory for Cells {
    fn make_default_encoder<'a>(
        &self,
        field: &'a FieldRef,
        array: &'a dyn Array,
        _: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        let is_json = field.extension_type_name() == Some("arrow.json");
        let is_bytes = matches!(
            array.data_type(),
            DataType::Binary | DataType::LargeBinary | DataType::BinaryView
        );
        let Some(cells) = (is_json || is_bytes).then(|| cells(array)).flatten() else {
            return Ok(None);
        };
        let json = |cell: Option<&'a [u8]>| {
            let not_text =
                |_| ArrowError::JsonError(format!("{} has bytes that are not UTF-8", field.name()));
            let text = str::from_utf8(cell.unwrap_or_default()).map_err(not_text)?;
            let is_sound = is_json && serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok();
            Ok(if is_sound {
                text.into()
            } else {
                serde_json::Value::from(text).to_string().into()
            })
        };
        let texts = cells.into_iter().map(json).collect::<Result<_, ArrowError>>()?;
        Ok(Some(NullableEncoder::new(Box::new(Texts(texts)), array.nulls().cloned())))
    }
}
