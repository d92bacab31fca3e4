//! Bucketed gradients on named buffers.

use rankwise::sync::{Gradients, Strategy, Variable};

use crate::support::{assert_says, config, on_ranks, with_config};

fn variables(names: &str, len: usize) -> Vec<Variable> {
    names.chars().map(|name| Variable::dense(name, [len])).collect()
}

#[test]
fn variables_are_matched_by_name_and_may_be_unused() {
    for bytes_per_pack in [0, 16, 1 << 20] {
        let mut config = config(2);
        config.collective.bytes_per_pack = bytes_per_pack;
        with_config(config, |session| {
            let names = ["abcd", "dbca"][session.rank()];
            let index = |name| names.find(name).unwrap();
            let mut gradients =
                Gradients::new(session.world(), &variables(names, 2), &Strategy::default())
                    .unwrap();
            for step in [1.0, 10.0] {
                for micro_batch in [1.0, 2.0, 3.0] {
                    gradients.add(index('a'), &[micro_batch * step; 2]).unwrap();
                }
                gradients.ready(index('a'));
                assert!(gradients.add(index('a'), &[0.0; 2]).is_err());
                gradients.add(index('d'), &[session.rank() as f32; 2]).unwrap();
                if session.rank() == 1 {
                    gradients.add(index('b'), &[8.0; 2]).unwrap();
                }
                gradients.finish().unwrap();
                let first = |name| gradients.get(index(name)).map(|gradient| gradient[0]);
                assert_eq!(
                    ['a', 'b', 'c', 'd'].map(first),
                    [Some(6.0 * step), Some(4.0), None, Some(0.5)]
                );
                gradients.clear().unwrap();
            }
        });
    }
}

#[test]
fn ranks_with_other_variables_are_all_told() {
    on_ranks(3, |session| {
        for (odd, said) in [
            (variables("ab", 3), ["\"a\"", "rank 0 has [2]", "rank 2 has [3]"]),
            (variables("a", 2), ["\"b\"", "rank 0 has [2]", "rank 2 has none"]),
            (variables("abc", 2), ["\"c\"", "rank 0 has none", "rank 2 has [2]"]),
            (variables("abb", 2), ["\"b\"", "rank 2", "listed twice"]),
        ] {
            let own = if session.rank() == 2 { odd } else { variables("ab", 2) };
            assert_says(
                Gradients::new(session.world(), &own, &Strategy::default()).unwrap_err(),
                &said,
            );
        }
    });
}
