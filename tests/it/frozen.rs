//! A frozen parameter is never updated and never travels, whatever trains the others.

use candle_core::Device;
use rankwise::nn::{Form, Parameters, Pass, Resident, Store};
use rankwise::sync::{PSSynchronizer, Replica, Strategy, Variable};
use rankwise::zero::{Footprint, Sharded};
use rankwise::{Config, Error, Session};

use crate::nn::{assert_near, wave};
use crate::support::{over_tcp, settings, with_config};

const TABLE: [usize; 2] = [4096, 8];

fn variables() -> [Variable; 2] {
    [Variable::dense("table", TABLE).frozen(), Variable::dense("norm", [TABLE[1]])]
}

fn store(session: &Session, config: &Config, strategy: &Strategy) -> Store {
    let first = |index: usize| wave(index, variables()[index].size());
    if config.zero.stage == 0 {
        let named = variables().into_iter().zip([0, 1].map(first));
        return Replica::new(session.world(), named, strategy, &config.optimizer).unwrap().into();
    }
    let load = |index, range: std::ops::Range<usize>| Ok::<_, Error>(first(index)[range].to_vec());
    Sharded::new(session.world(), &variables(), config, load).unwrap().into()
}

fn loss(pass: &Pass, model: &Parameters, token: u32) -> candle_core::Tensor {
    let [table, norm] = ["table", "norm"].map(|name| model.get(name).unwrap());
    let rows = pass.rms_norm(&pass.embed(&table, &[token, 7], None).unwrap(), &norm, 0.1).unwrap();
    pass.cross_entropy(&rows, &table, &[3, token]).unwrap()
}

fn traffic(session: &Session) -> u64 {
    let groups = session.stats().wait().unwrap().total().groups;
    groups
        .values()
        .flat_map(|calls| calls.values())
        .map(|it| it.sent_bytes + it.received_bytes)
        .sum()
}

/// The norm's weights after a step in this form, or by a [`Resident`].
fn step(overrides: &str, strategy: Strategy, form: Option<Form>) -> Vec<f32> {
    let config = settings(&format!("cluster.world_size=2 optimizer.weight_decay=0.5 {overrides}"));
    let mut by_rank = with_config(over_tcp(config.clone()), move |session| {
        let (model, token) =
            (Parameters::new(store(&session, &config, &strategy)), session.rank() as u32);
        let resident = form
            .is_none()
            .then(|| Resident::new(session.world(), &model, &Device::Cpu, &config.optimizer));
        let before = traffic(&session);
        // The server's rank must have looked before the other sends it anything.
        session.world().blocking().barrier().unwrap();
        if let Some(mut resident) = resident.map(Result::unwrap) {
            resident.accumulate(&loss(&resident.pass().unwrap(), &model, token)).unwrap();
            resident.step(0.1).and_then(|_| resident.store()).unwrap();
        } else {
            let pass = model.pass(form.clone().unwrap()).unwrap();
            let loss = loss(&pass, &model, token);
            pass.backward(&loss).unwrap();
            model.store().step(0.1).unwrap();
        }
        let bytes = traffic(&session) - before;
        assert!((1..4000).contains(&bytes), "{bytes} bytes have travelled");
        let [table, norm] =
            [0, 1].map(|index| model.iter().nth(index).unwrap().values().unwrap().to_vec());
        assert!(table == wave(0, table.len()) && norm != wave(1, norm.len()));
        model.store().replica().map_or(Ok(()), Replica::leave).unwrap();
        norm
    });
    by_rank.swap_remove(0)
}

#[test]
fn it_stays_as_it_is_and_sends_nothing_on_every_path() {
    let plain = step("", Strategy::default(), Some(Form::Plain(Device::Cpu)));
    for (overrides, strategy, form) in [
        ("", Strategy::default(), Some(Form::Fused)),
        ("", Strategy::default(), None),
        ("", Strategy::uniform(PSSynchronizer::on_rank(0)), Some(Form::Fused)),
        ("zero.stage=1", Strategy::default(), Some(Form::Fused)),
        ("zero.stage=2", Strategy::default(), Some(Form::Plain(Device::Cpu))),
    ] {
        assert_near(overrides, &step(overrides, strategy, form), &plain);
    }
}

#[test]
fn it_takes_the_room_of_its_weights_alone() {
    let (config, weights) = (settings("zero.stage=1"), (TABLE[0] * TABLE[1] * 4) as u64);
    let overview = Strategy::default().overview(&variables(), 2, &config.optimizer, 1).unwrap();
    assert!((weights..weights + 1000).contains(&overview.ranks[0].worker));
    // A checkpoint is loaded through a shard and its gathered whole.
    assert!(Footprint::new(&variables(), 2, &config).unwrap().device < 3 * weights);
}
