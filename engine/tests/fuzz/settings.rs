//! Configuration and profile files, and the values of parameters.

use super::Target;
use crate::config::sections::verbs::ReceiveQueues;
use crate::config::text::{self, Statement};
use crate::config::{AdapterId, Config, Parameter, Profile, Resolve, Settings, Value, check_text};

pub const TARGETS: &[Target] = &[
    Target { name: "config-file", seeds: files, run: file },
    Target { name: "value", seeds: values, run: value },
    Target { name: "receive-queues", seeds: queue_lists, run: queues },
];

/// Every parameter's default, and a few values of the kinds whose default is empty.
fn examples() -> impl Iterator<Item = (&'static str, &'static str)> {
    let rarer = [
        ("job.key", "a secret"),
        ("device.include", "shm, udp"),
        ("net.include", "eth0,ib*,10.1.0.0/16,fd00::1"),
        ("udp.ports", "7000-7099"),
        ("verbs.include", "mlx5_0,mlx5_1:2"),
        ("pool.max", "1.5 GiB"),
        ("thread.housekeeping_cores", "0x1, 0b10, 1_0"),
    ];
    Parameter::all().map(|row| (row.name, row.default)).chain(rarer)
}

fn files() -> Vec<Vec<u8>> {
    let line = |(name, value)| format!("{name} = {}\n", text::toml_value(value));
    let mut profile = Profile::new("tuned", "measured");
    (profile.vendor_ids, profile.part_ids, profile.cpu) = (vec![1], vec![2], Some(String::new()));
    profile.set("verbs.mtu", 1024).expect("it is an MTU");
    let by_hand = "version = 1\r\n/* a */ [shm] ; b\ncredits = 8 # c\n[net]\n\
                   include = [\n 'lo', # d\n \"\"\"eth0\"\"\"]\n[[profile]]\nudp = { offload = false }";
    examples().map(line).chain([profile.to_string(), by_hand.into()]).map(Vec::from).collect()
}

fn file(input: &[u8]) -> bool {
    let Ok(text) = text::decode(input) else { return false };
    let lines = 1..=text.lines().count();
    for (line, statement) in text::statements(&text) {
        assert!(lines.contains(&line));
        if let Statement::Pair(_, value) = statement {
            let written = text::statements(&format!("a = {}", text::toml_value(&value)));
            assert_eq!(written, [(1, Statement::Pair("a".into(), value))]);
        }
    }
    let Ok(settings) = check_text(&text, "input") else { return false };
    std::hint::black_box((settings.warnings(), settings.for_adapter(ADAPTER).is_ok()));
    true
}

const ADAPTER: AdapterId = AdapterId { vendor: 1, part: 2 };

/// A value follows a byte that picks its parameter.
fn values() -> Vec<Vec<u8>> {
    let seed = |(name, value): (&str, &str)| {
        let row = Parameter::all().position(|row| row.name == name).expect("it is a parameter");
        [&[u8::try_from(row).expect("a byte picks any parameter")], value.as_bytes()].concat()
    };
    examples().map(seed).collect()
}

fn value(input: &[u8]) -> bool {
    static DEFAULTS: std::sync::LazyLock<Config> = std::sync::LazyLock::new(Config::new);
    let [row, text @ ..] = input else { return false };
    let Some(row) = Parameter::all().nth(usize::from(*row)) else { return false };
    let set = |text: &str| DEFAULTS.clone().set(row.name, text);
    let Ok(config) = set(&String::from_utf8_lossy(text)) else { return false };
    let shown = config.get(row.name).expect("it is a parameter");
    assert_eq!(set(&shown).map(|again| again.get(row.name)), Ok(Some(shown)));
    std::hint::black_box(config.resolve().as_ref().map(Settings::warnings).is_ok());
    true
}

fn queue_lists() -> Vec<Vec<u8>> {
    let derived = [0, 12 << 10].map(|limit| ReceiveQueues::for_eager_limit(limit).show());
    derived.into_iter().chain(["p,128: S, 2K,,128 :X,64K,64".into()]).map(Vec::from).collect()
}

fn queues(input: &[u8]) -> bool {
    let Ok(queues) = ReceiveQueues::parse(&String::from_utf8_lossy(input)) else { return false };
    assert_eq!(ReceiveQueues::parse(&queues.show()).as_ref(), Ok(&queues));
    assert!(queues.iter().all(|queue| (1..queue.count).contains(&queue.low)));
    #[cfg(feature = "verbs")]
    super::verbs::fit_to_adapters(queues);
    true
}
