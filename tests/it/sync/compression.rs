//! The two compressors.

use rankwise::Session;
use rankwise::sync::Compressor::{self, HorovodCompressor, HorovodCompressorEF};
use rankwise::sync::{Gradients, Residuals, Strategy, Variable};

use super::{Random, compressed};
use crate::support::{assert_says, on_ranks};

fn gradients(session: &Session, variables: &[Variable], compressor: Compressor) -> Gradients {
    Gradients::new(session.world(), variables, &Strategy::uniform(compressed(compressor))).unwrap()
}

fn mean(gradients: &mut Gradients, own: &[f32]) -> Vec<f32> {
    gradients.add(0, own).unwrap();
    gradients.finish().unwrap();
    let mean = gradients.get(0).unwrap().to_vec();
    gradients.clear().unwrap();
    mean
}

#[test]
fn error_feedback_delivers_a_gradient_too_small_for_f16() {
    on_ranks(4, |session| {
        for variable in [Variable::dense("w", [5]), Variable::sparse("w", [5])] {
            let [plain, fed_back] = [HorovodCompressor, HorovodCompressorEF].map(|compressor| {
                let mut gradients =
                    gradients(&session, std::slice::from_ref(&variable), compressor);
                let own = [0.0, 0.0, 0.0, 0.0, if session.rank() == 1 { 1e-8 } else { 0.0 }];
                (0..100).map(|_| mean(&mut gradients, &own)[4]).sum::<f32>()
            });
            assert_eq!(plain, 0.0);
            assert!((fed_back / (100.0 * 1e-8 / 4.0) - 1.0).abs() < 0.04, "{fed_back}");
        }
    });
}

#[test]
fn the_owner_of_a_slice_feeds_back_the_rounding_of_the_sum() {
    on_ranks(2, |session| {
        // Each is exact in f16, and their sum is not.
        let own = [[1.0], [2_f32.powi(-13)]][session.rank()];
        let totals = [HorovodCompressor, HorovodCompressorEF].map(|compressor| {
            let mut gradients = gradients(&session, &[Variable::dense("w", [1])], compressor);
            let step = |_| {
                // A step that leaves the variable unused must not spend the residual.
                gradients.clear().unwrap();
                mean(&mut gradients, &own)[0]
            };
            (0..16).map(step).sum::<f32>()
        });
        assert_eq!(totals, [8.0, 8.0 + 2_f32.powi(-10)]);
    });
}

#[test]
fn a_finite_gradient_stays_finite_and_sums_are_made_in_f32() {
    on_ranks(4, |session| {
        for compressor in [HorovodCompressor, HorovodCompressorEF] {
            let mut gradients = gradients(&session, &[Variable::dense("w", [3])], compressor);
            for size in [60_000.0, 1e6, -1e30] {
                assert!((mean(&mut gradients, &[size; 3])[1] / size - 1.0).abs() < 2e-3);
            }
            assert!((0..3).all(|_| mean(&mut gradients, &[f32::MAX; 3])[0].is_finite()));
            assert!(mean(&mut gradients, &[f32::NAN; 3])[0].is_nan());
            assert!(mean(&mut gradients, &[0.0; 3])[0].is_finite());
        }
        let mut gradients = gradients(&session, &[Variable::dense("w", [1])], HorovodCompressor);
        assert_eq!(mean(&mut gradients, &[[2048.0, 1.0, -2048.0, 1.0][session.rank()]]), [0.5]);
    });
}

#[test]
fn residuals_that_are_put_back_give_the_same_bits() {
    on_ranks(3, |session| {
        let variables = [Variable::dense("w", [50, 41])];
        let own = |step: u64| Random(step * 10 + session.rank() as u64).values(50 * 41);
        let [mut first, mut resumed, mut forgetful] =
            [(); 3].map(|()| gradients(&session, &variables, HorovodCompressorEF));
        mean(&mut first, &own(0));
        let kept = first.residuals(0).unwrap();
        assert!([&kept.own, &kept.summed].iter().all(|it| it.iter().any(|&value| value != 0.0)));
        resumed.set_residuals(0, &kept).unwrap();
        let next = mean(&mut first, &own(1));
        assert!(mean(&mut resumed, &own(1)) == next && mean(&mut forgetful, &own(1)) != next);

        // As from a job of another size: one rank has all that was owed.
        let owed = if session.rank() == 2 { 0.75 } else { 0.0 };
        let owed = Residuals { own: vec![owed; 50 * 41], summed: vec![owed; 50 * 41] };
        resumed.set_residuals(0, &owed).unwrap();
        assert_eq!(mean(&mut resumed, &[0.0; 50 * 41]), [0.5; 50 * 41]);

        let mut plain = gradients(&session, &variables, HorovodCompressor);
        assert_eq!(plain.residuals(0), None);
        assert_says(plain.set_residuals(0, &kept).unwrap_err(), &["\"w\" has no error feedback"]);
    });
}
