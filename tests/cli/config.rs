//! Layers, files and profiles, through `Config` and `tickwire config`.

use tickwire::Config;
use tickwire_engine::config::sections::SECTIONS;
use tickwire_engine::config::{Parameter, Profile, Resolve, cpu_name};

use crate::user::User;

fn pair(value: &str, origin: &str) -> (String, String) {
    (value.into(), origin.into())
}

#[test]
fn each_layer_overrides_the_one_before() {
    let mut user = User::new();
    assert_eq!(user.show(&["job.timeout"]), pair("60s", "default"));
    let profile = "[[profile]]\nname = 'site'\nsource = 'a guess'\njob.timeout = '1s'";
    let path = user.write(".config/tickwire/profiles/site.toml", profile);
    let origin = format!("profile \"site\" at {}:4, a guess", path.display());
    assert_eq!(user.show(&["job.timeout"]), pair("1s", &origin));
    user.write("job.toml", "[job]\ntimeout = '2s'");
    user.export("TICKWIRE_CONFIG", "job.toml");
    assert_eq!(user.show(&["job.timeout"]), pair("2s", "job.toml:2"));
    user.export("TICKWIRE_JOB_TIMEOUT", "3s");
    assert_eq!(
        user.show(&["job.timeout"]),
        pair("3s", "environment variable TICKWIRE_JOB_TIMEOUT")
    );
}

#[test]
fn code_wins_whatever_the_order_of_the_calls() {
    let user = User::new();
    let file = user.write("job.toml", "job.timeout = '2s'");
    let before = Config::new().set("job.timeout", "4s").unwrap().file(&file).unwrap();
    let after = Config::new().file(&file).unwrap().set("job.timeout", "4s").unwrap();
    assert_eq!([before, after].map(|config| config.get("job.timeout").unwrap()), ["4s", "4s"]);
}

#[test]
fn files_are_read_as_people_write_them() {
    let utf16: Vec<u8> =
        "\u{feff}job.timeout = 9s".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts: [&[u8]; 9] = [
        b"version = 1\n[job]\ntimeout = \"9s\"\n",
        b"\xef\xbb\xbf[job]\r\ntimeout = '9s'\r\n",
        b"# caf\xe9\r\t[ JOB ] ; the job\r  TimeOut\t=  9 S  # why not\r",
        b"job.timeout=9000ms",
        b"\"job\" . 'timeout' = \"\"\"\n9s\"\"\"#comment",
        b"job = { timeout = '9s' }",
        b"// one\n/* two\nthree */\njob.timeout = 9s // four",
        b"job.timeout = 9s\n[job]\ntimeout = 9s",
        &utf16,
    ];
    let user = User::new();
    for text in texts {
        let config = Config::new().file(user.write("job.toml", text)).unwrap();
        assert_eq!(config.get("job.timeout").unwrap(), "9s", "{}", text.escape_ascii());
    }
}

#[test]
fn every_problem_is_reported_with_file_line_and_cause() {
    let user = User::new();
    let lines = [
        ("job.timeuot = 1s", "job.timeuot: no such parameter; the nearest is job.timeout"),
        ("job.timeout = 200h", "job.timeout: 200h is out of range: allowed are 1ms to 168h"),
        ("job.timeout = 1s", "job.timeout: ambiguous: line 2 gives it another value"),
        ("job.key = \"open", "job.key: a quote or bracket is never closed"),
        ("job.key = a#b", "job.key: the # is ambiguous"),
        ("job.key = 'a' b", "job.key: text follows the value"),
        ("job.key = “a”", "job.key: the quotes are typographic"),
        ("just words", "expected `name = value`"),
        ("[job", "the section's name lacks its closing ]"),
        ("[profile.job]", "[profile.job] needs a [[profile]] before it"),
    ];
    user.write("bad.toml", lines.map(|(line, _)| line).join("\n"));
    let report = user.refused(&["check", "bad.toml"], &["10 problems"]).stderr;
    for (line, (_, cause)) in (1..).zip(lines) {
        assert!(report.contains(&format!("bad.toml:{line}: {cause}")), "{cause} in {report}");
    }
}

#[test]
fn files_that_are_not_settings_are_refused() {
    let user = User::new();
    user.write("full.toml", "#".repeat(1 << 20));
    assert_eq!(user.config(&["check", "full.toml"]).stdout, "full.toml is valid\n");
    user.write("over.toml", "#".repeat((1 << 20) + 1));
    user.refused(&["check", "over.toml"], &["over.toml: is larger than 1 MiB"]);
    user.refused(&["check", "/dev/zero"], &["larger than 1 MiB"]);
    user.refused(&["check", "absent.toml"], &["absent.toml: cannot be read"]);
    user.write("binary", b"\x7fELF\0\0");
    user.refused(&["check", "binary"], &["not a text file"]);
    user.write("noise", "a = 1\n".repeat(100_000));
    user.refused(&["check", "noise"], &["100 problems", "the rest was not checked"]);
    user.write("future.toml", "version = 2\nnew.name = 1");
    let report = user.refused(&["check", "future.toml"], &[]).stderr;
    assert_eq!(report, "tickwire: future.toml:1: version: this release reads format 1, not 2\n");
}

#[test]
fn a_file_whose_parts_would_multiply_is_refused() {
    let user = User::new();
    let rows: String = (0..1000).map(|row| format!("k{row}=1,")).collect();
    user.write("table", format!("{} = {{{rows}}}", "a".repeat(1000)));
    user.refused(&["check", "table"], &["table:1: a table's name is over 128 bytes"]);
    user.write("list", format!("net.include = {}", "a,".repeat(10_000)));
    user.refused(&["check", "list"], &["list:1: it is longer than 16 KiB"]);
    user.write("words", format!("--mca btl {}", "a,".repeat(10_000)));
    user.refused(&["import", "words"], &["words:1: it is longer than 16 KiB"]);
    user.write("profiles", "[[profile]]\n".repeat(2000));
    let report = user.refused(&["check", "profiles"], &[]).stderr;
    assert_eq!(report, "tickwire: profiles:1025: a file has at most 1024 profiles\n");
}

#[test]
fn a_mistyped_variable_gets_the_nearest_real_one() {
    let mut user = User::new();
    user.export("TICKWIRE_RANK", "0").export("TICKWIRE_TEST_SEED", "1").export("MV2_VBUF_MAX", "x");
    assert!(user.config(&["check"]).succeeded);
    user.export("TICKWIRE_JOBTIMEOUT", "1s").export("TICKWIRE_KEY", "k");
    user.export("TICKWIRE_RANKS", "2").export("TICKWIRE_JOB_TIMEOUT", "5");
    let nearest = ["is TICKWIRE_JOB_TIMEOUT\n", "is TICKWIRE_JOB_KEY\n", "is TICKWIRE_RANK\n"];
    user.refused(&["check"], &nearest);
    user.refused(&["check"], &["TICKWIRE_JOB_TIMEOUT: \"5\" is ambiguous: add a unit"]);
}

#[test]
fn only_a_variable_that_is_close_to_a_real_one_is_an_error() {
    let mut user = User::new();
    let sections = SECTIONS.iter().map(|section| format!("_{}", section.name.to_uppercase()));
    // What Kubernetes sets for Services called `tickwire`, `tickwire-demo`, `tickwire-udp`...
    for service in sections.chain(["", "_DEMO", "_ROOT", "_RANK_0"].map(String::from)) {
        for (ending, value) in [
            ("SERVICE_HOST", "198.18.0.9"),
            ("SERVICE_PORT", "7000"),
            ("SERVICE_PORT_DATA", "7000"),
            ("PORT", "udp://198.18.0.9:7000"),
            ("PORT_7000_UDP", "udp://198.18.0.9:7000"),
            ("PORT_7000_UDP_PROTO", "udp"),
            ("PORT_7000_UDP_PORT", "7000"),
            ("PORT_7000_UDP_ADDR", "198.18.0.9"),
        ] {
            user.export(&format!("TICKWIRE{service}_{ending}"), value);
        }
    }
    for name in ["HOME", "HOST", "DIR", "VERSION", "LIB", "IMAGE", "JOB_ID", "JOB_NAME"] {
        user.export(&format!("TICKWIRE_{name}"), "x");
    }
    assert_eq!(user.config(&["check"]).stderr, "");
    for (slip, meant) in [
        ("UDP_PORT", "UDP_PORTS"),
        ("udp_ports", "UDP_PORTS"),
        ("PROFILE", "PROFILES"),
        ("SHM_RING", "SHM_RING_SIZE"),
        ("SINGLE_COPY", "SHM_SINGLE_COPY"),
        ("UDP_CHECKSUM", "DATAGRAM_CHECKSUM"),
        ("RENDEVOUS_PROTOCALL", "RENDEZVOUS_PROTOCOL"),
    ] {
        let nearest = format!("the nearest is TICKWIRE_{meant}\n");
        User::new().export(&format!("TICKWIRE_{slip}"), "7000").refused(&["check"], &[&nearest]);
    }
}

#[test]
fn the_key_is_taken_verbatim_and_never_shown() {
    for key in ["none", " padded ", "\"quoted\" # not a comment"] {
        let config = Config::new().set("job.key", key).unwrap();
        let settings = config.resolve().unwrap();
        assert_eq!(settings.job.key.as_ref().unwrap().expose(), key);
        assert_eq!(config.get("job.key").unwrap(), "(hidden)");
    }
    let config = Config::new().set("job.key", "sesame").unwrap();
    let mut user = User::new();
    user.export("TICKWIRE_JOB_KEY", "sesame");
    user.write(
        "bad.toml",
        "job.key = 'sesame\njob.key sesame\njob.kye = sesame\njob.key = \"sesame\\q\"",
    );
    let outputs =
        [&["show"][..], &["show", "--json"], &["check", "bad.toml"]].map(|a| user.config(a));
    assert!(!format!("{config:?} {:?} {outputs:?}", config.resolve()).contains("sesame"));
}

#[test]
fn show_lists_every_parameter_or_those_asked_for() {
    let user = User::new();
    let everything = user.config(&["show"]).stdout;
    assert!(Parameter::all().all(|row| everything.contains(&format!("\n{} = ", row.name))));
    assert!(everything.contains("How long ranks wait"));
    let few = user.config(&["show", "JOB", "--level", "1"]).stdout;
    assert!(few.contains("job.key") && !few.contains("job.timeout"), "{few}");
    user.refused(&["show", "job.timout"], &["the nearest is job.timeout"]);
}

#[test]
fn a_profile_holds_only_on_its_cpu_and_the_narrower_wins() {
    let mut user = User::new();
    let cpu = cpu_name().to_uppercase();
    let profiles = format!(
        "[[profile]]\ncpu = '{cpu}'\n[profile.job]\ntimeout = 1s\n\
         [[profile]]\ncpu = 'Zilog Z80'\njob.timeout = 2s\n\
         [[profile]]\njob.timeout = 3s\n"
    );
    user.write("a.toml", profiles);
    user.write("more/b.toml", "[[profile]]\njob.timeout = 4s");
    user.write(".config/tickwire/profiles/unread.toml", "not read while the variable is set");
    assert_eq!(user.export("TICKWIRE_PROFILES", "a.toml:more").show(&["job.timeout"]).0, "1s");
    assert_eq!(user.export("TICKWIRE_PROFILES", "more").show(&["job.timeout"]).0, "4s");
    assert_eq!(user.export("TICKWIRE_PROFILES", "").show(&["job.timeout"]).0, "60s");
}

#[test]
fn a_profile_that_could_never_take_effect_is_refused() {
    let mut user = User::new();
    let text = "job.timeout = 1s\n[[profile]]\nvendor_id = 1\njob.timeout = 1s\n\
                [[profile]]\nvendor_part_id = 1\nvendor = 1\njob.key = k\n";
    user.write("p.toml", text);
    user.write("q.toml", "[[profile]]\nvendor_id = 1\nverbs.max_ports = 1");
    user.export("TICKWIRE_PROFILES", "p.toml:q.toml:absent").refused(
        &["check"],
        &[
            "p.toml:1: job.timeout: in a file of profiles it needs a [[profile]]",
            "p.toml:4: job.timeout holds for the whole engine",
            "p.toml:5: a profile with vendor_part_id needs vendor_id",
            "p.toml:7: vendor: a profile takes name,",
            "p.toml:8: job.key: a secret does not belong",
            "q.toml:3: verbs.max_ports holds for the whole engine",
            "absent: cannot be read",
        ],
    );
}

#[test]
fn a_written_profile_replaces_the_old_one_and_is_read_back() {
    let user = User::new();
    let path = user.write(".config/tickwire/profiles/tuned.toml", "old");
    let mut profile = Profile::new("a \"name\"\n[job]", "measured # here");
    profile.cpu = Some(cpu_name().into());
    assert!(profile.set("job.timeout", "0s").is_err());
    profile.set("job.timeout", "7s").unwrap();
    profile.write(&path).unwrap();
    let (value, origin) = user.show(&["job.timeout"]);
    assert_eq!(value, "7s");
    assert!(origin.contains(&format!("{:?}", profile.name)) && origin.ends_with("measured # here"));
    assert_eq!(path.parent().unwrap().read_dir().unwrap().count(), 1);
}

#[test]
fn an_adapters_profiles_lie_under_the_file_and_the_environment() {
    let mut user = User::new();
    let eager_limit =
        |user: &User, adapter| user.show(&["verbs.eager_limit", "--adapter", adapter]);
    assert_eq!(eager_limit(&user, "0x2c9:1").1, "default");
    let (value, origin) = eager_limit(&user, "0x2c9:4119");
    assert_eq!(value, "16K");
    assert!(origin.starts_with("built-in profile") && origin.ends_with("not measured"), "{origin}");
    let profiles = "[[profile]]\nvendor_id = 0x2c9\nvendor_part_id = [4115]\nverbs.eager_limit = 1K\n\
                    [[profile]]\nvendor_id = 0x2c9\nverbs.eager_limit = 2K\n\
                    [[profile]]\nvendor_id = 0x2c9\ncpu = Zilog\nverbs.eager_limit = 9K\n";
    user.write(".config/tickwire/profiles/mine.toml", profiles);
    assert_eq!(eager_limit(&user, "0x2c9:4115").0, "1K");
    assert_eq!(eager_limit(&user, "0x2c9:4119").0, "2K");
    assert_eq!(user.show(&["verbs.eager_limit"]).1, "default");
    user.write("job.toml", "verbs.eager_limit = 3K");
    assert_eq!(eager_limit(user.export("TICKWIRE_CONFIG", "job.toml"), "0x2c9:4115").0, "3K");
    assert_eq!(eager_limit(user.export("TICKWIRE_VERBS_EAGER_LIMIT", "4K"), "0x2c9:4115").0, "4K");
}

#[test]
fn broken_rules_are_reported_together_with_bad_values() {
    let user = User::new();
    let text = "[verbs]\ninclude = a\nexclude = b\nmtu = 1500\nshared_limit = 500\nack_timeout = 32\n\
                [shm]\nring_size = 100K\n[net]\ninclude = eth0\nexclude = eth1\n";
    user.write("bad.toml", text);
    user.refused(
        &["check", "bad.toml"],
        &[
            "verbs.include = a (bad.toml:2), verbs.exclude = b (bad.toml:3): set only one",
            "verbs.mtu = 1500 (bad.toml:4): ",
            "verbs.shared_limit = 500 (bad.toml:5)",
            "bad.toml:6: verbs.ack_timeout: 32 is out of range",
            "shm.ring_size = 100K (bad.toml:8): ",
            "net.exclude = eth1 (bad.toml:11): ",
        ],
    );
}

#[test]
fn a_rule_is_not_blamed_for_a_refused_value_or_one_that_is_mended_later() {
    let user = User::new();
    user.write("typo.toml", "[verbs]\nshared_limit = 500\nreceive_queues = 'Q,64K,1000'");
    let report = user.refused(&["check", "typo.toml"], &["typo.toml:3: "]).stderr;
    assert!(!report.contains("shared_limit"), "{report}");
    let config = Config::new().file(user.write("half.toml", "verbs.shared_limit = 500")).unwrap();
    assert!(config.resolve().is_err());
    assert!(config.set("verbs.receive_queues", "S,64K,1000").unwrap().resolve().is_ok());
}

#[test]
fn check_finds_a_broken_rule_in_a_profile_for_other_hardware() {
    let user = User::new();
    user.write("p.toml", "[[profile]]\nname = far\nvendor_id = 9\ncpu = Zilog\nverbs.mtu = 1500");
    user.refused(&["check", "p.toml"], &["verbs.mtu = 1500 (profile \"far\" at p.toml:5)"]);
}

#[test]
fn what_is_unwise_gets_a_warning_and_passes() {
    let user = User::new();
    for (line, warning) in [
        ("rails.stripe_threshold = 1K", "never striped"),
        ("rendezvous.pipeline_threshold = 16K", "is raised to"),
        ("vbuf.max = 12", "starts at its maximum"),
        ("verbs.receive_queues = P,65536,256,64,16", "credits return late"),
    ] {
        user.write("odd.toml", line);
        let output = user.config(&["check", "odd.toml"]);
        assert!(output.succeeded && output.stderr.contains(warning), "{output:?}");
    }
}
