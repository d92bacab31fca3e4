//! Values and sizes that other libraries have got wrong.

use rankwise::{Error, OwnedSlice, ReduceOp, Session, bf16, f16};

use crate::support::processes::{Process, role, start_job};
use crate::support::{assert_says, config, on_ranks, over_tcp, with_config};

#[test]
fn the_average_of_equal_halves_neither_overflows_nor_underflows() {
    on_ranks(4, |session| {
        for value in [60_000.0, 2_f32.powi(-24)].map(f16::from_f32) {
            for len in [1, 100_000] {
                let average = session.world().all_reduce(vec![value; len], ReduceOp::Average);
                assert_eq!(average.wait().unwrap(), vec![value; len]);
            }
        }
    });
}

#[test]
fn two_ranks_round_every_bf16_value_once_in_either_half_of_a_word() {
    type Combine = fn(f32, f32) -> f32;
    let of_rank =
        |rank: usize, index: usize| bf16::from_bits((index + rank * (index >> 16) * 131) as u16);
    // The buffer starts between two words, and has an odd length.
    let indices = (0..=4 << 16).map(|index| index ^ (index >> 16 & 1));
    on_ranks(2, move |session| {
        let ops: [(_, Combine); 3] = [
            (ReduceOp::Sum, |a, b| a + b),
            (ReduceOp::Product, |a, b| a * b),
            (ReduceOp::Average, |a, b| (a + b) / 2.0),
        ];
        for (op, combine) in ops {
            let own = [0].into_iter().chain(indices.clone()).map(|it| of_rank(session.rank(), it));
            let mut values = Vec::from_iter(own);
            session.world().blocking().all_reduce(&mut values[1..], op).unwrap();
            for (value, index) in values[1..].iter().zip(indices.clone()) {
                let exact = combine(of_rank(0, index).to_f32(), of_rank(1, index).to_f32());
                let expected = if exact.is_nan() { bf16::NAN } else { bf16::from_f32(exact) };
                assert_eq!(value.to_bits(), expected.to_bits(), "{op} at {index}");
            }
        }
    });
}

#[test]
fn min_and_max_keep_a_nan_from_any_rank() {
    on_ranks(5, |session| {
        for (holder, op) in (0..5).flat_map(|rank| [(rank, ReduceOp::Min), (rank, ReduceOp::Max)]) {
            let value = if session.rank() == holder { f32::NAN } else { session.rank() as f32 };
            let result = session.world().all_reduce(vec![value; 37], op).wait().unwrap();
            assert!(result.iter().all(|value| value.is_nan()));
        }
    });
}

#[test]
fn integers_average_without_overflow_and_bools_are_refused() {
    on_ranks(2, |session| {
        let own = vec![[120_i8, 100][session.rank()]];
        assert_eq!(session.world().all_reduce(own, ReduceOp::Average).wait().unwrap(), [110]);
        let error = session.world().all_reduce(vec![true], ReduceOp::Average).wait().unwrap_err();
        assert!(matches!(error, Error::Refused { .. }));
        assert_says(error, &["average", "bool"]);
    });
}

#[test]
fn a_sum_has_the_same_bits_alone_in_a_large_buffer_and_fused() {
    on_ranks(4, |session| {
        let (world, own) = (session.world(), [1e8_f32, 1.0, -1e8, 1.0][session.rank()]);
        let alone = world.all_reduce(vec![own], ReduceOp::Sum).wait().unwrap();
        let large = world.all_reduce(vec![own; 1_000_003], ReduceOp::Sum).wait().unwrap();
        let (mut first, mut second) = ([own; 3], [own; 700]);
        world
            .blocking()
            .all_reduce_many(&mut [&mut first, &mut [], &mut second], ReduceOp::Sum)
            .unwrap();
        // (1e8 + 1) + (-1e8 + 1) is 0 in f32, where summing from the left gives 1.
        let mut sums = alone.iter().chain(&large).chain(&first).chain(&second);
        assert!(sums.all(|sum| sum.to_bits() == 0));
    });
}

#[test]
fn a_reduce_leaves_the_other_ranks_inputs_alone() {
    on_ranks(3, |session| {
        for len in [5, 300_000] {
            let own = vec![session.rank() as u32 + 1; len];
            let result = session.world().reduce(own.clone(), ReduceOp::Sum, 1).wait().unwrap();
            assert_eq!(result, if session.rank() == 1 { vec![6; len] } else { own });
        }
    });
}

#[test]
fn ranges_of_one_vector_go_into_calls_with_no_copy() {
    on_ranks(2, |session| {
        let whole = vec![session.rank() as i64 + 1; 10];
        let address = whole.as_ptr();
        let mut front = OwnedSlice::from(whole);
        assert!(front.split_off(11).is_none());
        let back = session.world().all_reduce(front.split_off(4).unwrap(), ReduceOp::Sum);
        let mut front = session.world().all_reduce(front, ReduceOp::Max).wait().unwrap();
        assert!(front.join(vec![0].into()).is_err());
        front.join(back.wait().unwrap()).unwrap();
        let whole = front.into_vec();
        assert_eq!((whole.as_ptr(), &whole[2..6]), (address, &[2, 2, 3, 3][..]));
    });
}

fn all_reduce_over_two_gibibytes(session: Session) {
    const MARKED: [usize; 4] = [0, (1 << 31) - 1, 1 << 31, (1 << 31) + 98];
    let mut bytes = vec![0_u8; (1 << 31) + 99];
    MARKED.iter().for_each(|&index| bytes[index] = session.rank() as u8 + 1);
    session.world().blocking().all_reduce(&mut bytes, ReduceOp::Sum).unwrap();
    assert_eq!(MARKED.map(|index| std::mem::take(&mut bytes[index])), [3; 4]);
    assert!(bytes.chunks(4096).all(|chunk| *chunk == [0; 4096][..chunk.len()]));
}

/// One back end after another, so that only one pair of buffers exists at a time.
#[test]
fn buffers_may_exceed_two_gibibytes() {
    on_ranks(2, all_reduce_over_two_gibibytes);
    if role().is_none() {
        start_job("large", 2).into_iter().for_each(Process::passes);
        with_config(over_tcp(config(2)), all_reduce_over_two_gibibytes);
    }
}
