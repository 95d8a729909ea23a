//! `tickwire config import`.

use tickwire::Config;

use crate::user::User;

/// Imports `files`, or the environment. Returns the result, which is valid, and the report.
fn import(user: &User, files: &[&str]) -> (Config, String) {
    let output = user.config(&[&["import"], files].concat());
    assert!(output.succeeded, "{}", output.stderr);
    let path = user.write("imported.toml", &output.stdout);
    let check = user.config(&["check", "imported.toml"]);
    assert!(check.succeeded, "{}{}", output.stdout, check.stderr);
    (Config::new().file(path).unwrap(), output.stderr)
}

#[track_caller]
fn assert_values(config: &Config, expected: &str) {
    for (name, value) in expected.split_whitespace().map(|pair| pair.split_once('=').unwrap()) {
        assert_eq!(config.get(name).unwrap(), value, "{name}");
    }
}

#[test]
fn every_knob_is_translated_or_reported_with_its_reason() {
    let lines = include_str!("knobs.txt").lines();
    for line in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
        println!("{line}");
        let (setting, expected) = line.split_once(" -> ").unwrap_or((line, ""));
        let (name, value) = setting.split_once('=').unwrap();
        let name = if name.starts_with("MV") { name.into() } else { format!("OMPI_MCA_{name}") };
        let (config, report) = import(User::new().export(&name, value), &[]);
        assert_values(&config, expected);
        let is_reported = report.contains(&format!("environment: {name} has no effect here: "));
        assert_eq!(is_reported, expected.is_empty(), "{report}");
        assert!(!report.contains("not a known setting"), "{report}");
    }
}

#[test]
fn knobs_that_depend_on_each_other_combine_in_any_order() {
    let lines = [
        "MV2_DEFAULT_PORT=2",
        "MV2_IBA_HCA=mlx4_0:mlx4_1",
        "MV2_NUM_HCAS=2",
        "MV2_NUM_PORTS=2",
        "MV2_USE_RDMA_FAST_PATH=1",
        "MV2_POLLING_SET_LIMIT=64",
        "MV2_VBUF_TOTAL_SIZE=32K",
        "MV2_IBA_EAGER_THRESHOLD=512",
        "MV2_PREPOST_DEPTH=8",
        "MV2_USE_SRQ=0",
        "MV2_NUM_SLS=2",
        "MV2_USE_QOS=1",
        "MV2_NDREG_ENTRIES_MAX=500",
        "MV2_NDREG_ENTRIES=600",
    ];
    let user = User::new();
    for lines in [lines.to_vec(), lines.into_iter().rev().collect()] {
        user.write("mvapich2.conf", lines.join("\n"));
        let (config, report) = import(&user, &["mvapich2.conf"]);
        assert_eq!(report, "");
        assert_values(
            &config,
            "verbs.include=mlx4_0:2,mlx4_1:2 verbs.max_ports=4 verbs.fast_path_peers=64 \
             vbuf.size=32K verbs.eager_limit=512 verbs.service_levels=0,1 verbs.cache_entries=500 \
             verbs.receive_queues=P,128,8,6,4,4:P,640,8,6,4,4:P,65536,8,6,4,4",
        );
    }
}

#[test]
fn turning_off_the_only_transport_does_not_turn_on_the_others() {
    let mut user = User::new();
    user.export("OMPI_MCA_btl", "vader").export("MV2_USE_SHARED_MEM", "0");
    assert_values(&import(&user, &[]).0, "device.include=self");
}

#[test]
fn files_are_imported_as_people_write_them() {
    let mut user = User::new();
    user.export("MV2_USE_BLOCKING", "0");
    let text = "\u{feff}# site\r\n  BTL_OPENIB_EAGER_LIMIT\t= 64 KiB  # big\r\n\
                /* old:\r\nbtl_openib_ib_timeout = 3 */\r\n\
                btl_openib_if_include = \"mlx5_0:1, mlx5_1\"\r\n\
                btl_openib_use_message_coalescing=Off\r\n\
                --mca btl_openib_ib_retry_count 3 -x MV2_SRQ_MAX_SIZE=2K\r\n\
                export MV2_SPIN_COUNT=1 mv2_default_pkey='0x8001'\r\n\
                setenv MV2_RNDV_PROTOCOL r3";
    user.write("my params.conf", text);
    let (config, report) = import(&user, &["my params.conf"]);
    assert_values(
        &config,
        "verbs.eager_limit=64K verbs.ack_timeout=20 verbs.include=mlx5_0:1,mlx5_1 \
         coalesce.max_messages=1 verbs.retry_count=3 verbs.shared_max=2048 \
         verbs.partition_key=32769 rendezvous.protocol=r3 wait.sleep=true",
    );
    assert!(
        report.starts_with("my params.conf:8: MV2_SPIN_COUNT has no effect here: "),
        "{report}"
    );
}

#[test]
fn a_value_that_loses_to_another_is_reported() {
    let user = User::new();
    user.write(
        "a",
        "btl_openib_ib_mtu = 3\nbtl_openib_eager_limit = 1K\nbtl_openib_eagre_limit = 1",
    );
    user.write("b", "btl_openib_mtu = 4\nMV2_IBA_EAGER_THRESHOLD = 2K\norte_tmpdir_base = /tmp");
    let (config, report) = import(&user, &["a", "b"]);
    assert_values(&config, "verbs.mtu=2K verbs.eager_limit=2K");
    for part in [
        "a:1: btl_openib_ib_mtu has no effect here: b:1 sets it again",
        "a:2: btl_openib_eager_limit has no effect here: MV2_IBA_EAGER_THRESHOLD also sets",
        "the nearest is btl_openib_eager_limit",
        "b:3: orte_tmpdir_base has no effect here: it is not a known setting",
    ] {
        assert!(report.contains(part), "{part} in {report}");
    }
}

#[test]
fn bad_values_are_all_reported_and_nothing_is_written() {
    let user = User::new();
    let text = "btl_openib_ib_timeout = 32\nbtl_openib_eager_limit = 64KB\nbtl_openib_mtu = 1500\n\
                btl_openib_pkey = 0x10000\nbtl_openib_ib_service_level = 16\nbtl_openib_cq_size 9\n\
                [No ids]\nmtu = 1024\n";
    user.write("bad.conf", text);
    user.write("huge.conf", "#".repeat((1 << 20) + 1));
    let parts = [
        "bad.conf:1: btl_openib_ib_timeout: 32 is out of range: allowed are 0 to 31",
        "bad.conf:2: btl_openib_eager_limit: \"64KB\" is ambiguous",
        "bad.conf:3: btl_openib_mtu: 1500 is not an MTU",
        "bad.conf:4: btl_openib_pkey: 0x10000 is out of range",
        "bad.conf:5: btl_openib_ib_service_level: 16 is out of range",
        "bad.conf:6: expected `name = value`",
        "bad.conf:7: [No ids] has no vendor_id",
        "huge.conf: is larger than 1 MiB",
    ];
    assert_eq!(user.refused(&["import", "bad.conf", "huge.conf"], &parts).stdout, "");
}

#[test]
fn values_that_break_a_rule_are_written_for_editing() {
    let user = User::new();
    user.write("both.conf", "btl_openib_if_include = a\nbtl_openib_if_exclude = b");
    let output =
        user.refused(&["import", "both.conf"], &["edit the output", "only one of the two"]);
    assert!(output.stdout.contains("include = \"a\"") && output.stdout.contains("exclude = \"b\""));
}

#[test]
fn a_value_cannot_write_lines_of_its_own() {
    let mut user = User::new();
    user.export("OMPI_MCA_btl", "self,x\n[job]\ntimeout = '1s'");
    assert_values(&import(&user, &[]).0, "device.include=self job.timeout=60s");
}

#[test]
fn adapter_sections_become_profiles() {
    let mut user = User::new();
    let text = "[default]\nvendor_id = 0\nvendor_part_id = 0\nuse_eager_rdma = 0\nmtu = 1024\n\
                ; ours\n[Acme \"Fast\" #2]\nVendor_ID = 0xAB, 17\nvendor_part_id = 1,0x2\n\
                use_eager_rdma = yes\nmtu = 4096\nmax_inline_data = 0\nreceive_queues = P,65536,64\n\
                rdmacm_reject_causes_connect_error = 1\n\
                [Broken]\nvendor_id = 0xAB\nvendor_part_id = 0\nignore_device = 1\n";
    user.write("adapters.ini", text);
    let (_, report) = import(&user, &["adapters.ini"]);
    assert!(
        report.starts_with("adapters.ini:14: rdmacm_reject_causes_connect_error has no effect")
    );
    user.export("TICKWIRE_CONFIG", "imported.toml");
    for (adapter, name, value) in [
        ("17:2", "verbs.mtu", "4K"),
        ("17:2", "verbs.fast_path_peers", "16"),
        ("0xab:1", "verbs.inline_size", "0"),
        ("0xab:1", "verbs.receive_queues", "P,65536,64,48,32,4"),
        ("0xab:1", "verbs.ignore", "false"),
        ("0xab:0", "verbs.ignore", "true"),
        ("5:5", "verbs.mtu", "1K"),
        ("5:5", "verbs.fast_path_peers", "0"),
    ] {
        assert_eq!(user.show(&[name, "--adapter", adapter]).0, value, "{name} of {adapter}");
    }
}

#[test]
fn no_value_makes_a_translation_panic() {
    let knobs = include_str!("knobs.txt").lines();
    let names: Vec<_> = knobs.filter_map(|line| Some(line.split_once('=')?.0)).collect();
    let user = User::new();
    for value in ["0", "-1", "255", "4294967295", "18446744073709551615", ":", ",", "^", "é:é", "1"]
    {
        user.write("odd", names.iter().map(|name| format!("{name}={value}\n")).collect::<String>());
        let output = user.config(&["import", "odd"]);
        assert!(output.succeeded || output.stderr.contains("\nerror: odd:"), "{}", output.stderr);
    }
}

#[test]
fn bytes_that_are_not_utf_8_never_reach_the_output() {
    let user = User::new();
    user.write("label", b"[Caf\xe9]\nvendor_id = 1\nvendor_part_id = 2\nmtu = 1024\n");
    assert!(user.config(&["import", "label"]).stdout.contains("name = \"Caf?\""));
    import(&user, &["label"]);
    user.write("value", b"--mca btl_openib_if_include caf\xe9\n");
    let parts = ["value:1: btl_openib_if_include: the value is not UTF-8"];
    assert_eq!(user.refused(&["import", "value"], &parts).stdout, "");
}
