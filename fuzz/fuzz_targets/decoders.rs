//! `cargo fuzz run --sanitizer none decoders -- -dict=fuzz/words.dict -max_total_time=600`

#![no_main]

#[path = "../../actors/tests/decoders/exercise.rs"]
mod exercise;

libfuzzer_sys::fuzz_target!(|input: &[u8]| exercise::exercise(input));
