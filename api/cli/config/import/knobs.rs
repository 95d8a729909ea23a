//! The knobs of Open MPI and MVAPICH that Tickwire has a parameter for.

use super::convert::*;
use super::draft::{Draft, Translated};
use super::queues;
use Rule::{Converted, Custom, Derived, Same};

/// How a knob is translated.
pub enum Rule {
    /// The parameter takes the value as it is.
    Same(&'static str),
    /// The parameter takes what the function makes of the value.
    Converted(&'static str, fn(&str) -> Translated<String>),
    /// The function sets what it likes.
    Custom(fn(&mut Draft, &str) -> Translated),
    /// The function builds on other knobs' results, so it runs after them, in the table's order.
    Derived(fn(&mut Draft, &str) -> Translated),
}

impl Rule {
    pub fn is_derived(&self) -> bool {
        matches!(self, Derived(_))
    }
}

/// The row number and rule for a canonical name.
pub fn find(name: &str) -> Option<(usize, &'static Rule)> {
    let row = KNOBS.iter().position(|(names, _)| names.contains(&name))?;
    Some((row, &KNOBS[row].1))
}

/// Names are canonical: Open MPI's have no `ib_`, and `device_` for `hca_`.
pub static KNOBS: &[(&[&str], Rule)] = &[
    // Choice of device
    (&["btl"], Custom(transports)),
    (&["MV2_USE_SHARED_MEM"], Derived(shared_memory)),
    (&["btl_openib_if_include"], Same("verbs.include")),
    (&["btl_openib_if_exclude"], Same("verbs.exclude")),
    (&["btl_usnic_if_include", "btl_tcp_if_include"], Converted("net.include", interfaces)),
    (&["btl_usnic_if_exclude", "btl_tcp_if_exclude"], Converted("net.exclude", interfaces)),
    (&["MV2_IBA_HCA"], Converted("verbs.include", adapters)),
    (&["MV2_DEFAULT_PORT"], Derived(port)),
    (&["btl_openib_max_btls"], Custom(|draft, value| most(draft, "verbs.max_ports", value))),
    (&["btl_usnic_max_btls"], Custom(|draft, value| most(draft, "rails.max", value))),
    (&["MV2_NUM_HCAS", "MV2_NUM_PORTS"], Custom(port_count)),
    (&["btl_openib_flags"], Custom(flags)),
    (&["btl_openib_ignore_device"], Converted("verbs.ignore", boolean)),
    // Pools
    (&["pml_cm_free_list_num"], Same("requests.initial")),
    (&["pml_cm_free_list_inc"], Same("requests.increment")),
    (&["pml_cm_free_list_max"], Converted("requests.max", limit)),
    (&["btl_openib_free_list_num", "MV2_VBUF_POOL_SIZE"], Custom(initial_vbufs)),
    (&["btl_openib_free_list_inc", "MV2_VBUF_SECONDARY_POOL_SIZE"], Same("vbuf.increment")),
    (&["btl_openib_free_list_max", "MV2_VBUF_MAX"], Converted("vbuf.max", limit)),
    (&["MV2_VBUF_TOTAL_SIZE"], Derived(vbuf_size)),
    // Eager and rendezvous
    (&["btl_openib_eager_limit", "MV2_IBA_EAGER_THRESHOLD"], Same("verbs.eager_limit")),
    (&["btl_usnic_eager_limit"], Custom(datagram_eager_limit)),
    (
        &["btl_sm_eager_limit", "btl_vader_eager_limit", "MV2_SMP_EAGERSIZE"],
        Same("shm.eager_limit"),
    ),
    (&["MV2_SMP_USE_CMA"], Converted("shm.single_copy", boolean)),
    (&["MV2_RNDV_PROTOCOL"], Converted("rendezvous.protocol", lower_case)),
    (&["MV2_R3_THRESHOLD"], Same("rendezvous.copy_threshold")),
    (&["MV2_R3_NOCACHE_THRESHOLD"], Same("rendezvous.unregistered_threshold")),
    (&["btl_openib_rdma_pipeline_send_length"], Same("rendezvous.pipeline_copy")),
    (&["btl_openib_rdma_pipeline_frag_size"], Same("rendezvous.piece_size")),
    (&["btl_openib_min_rdma_pipeline_size"], Same("rendezvous.pipeline_threshold")),
    // Receive queues
    (&["btl_openib_receive_queues"], Same("verbs.receive_queues")),
    (&["btl_openib_max_send_size"], Derived(queues::longest_frame)),
    (&["MV2_USE_SRQ"], Derived(queues::use_shared)),
    (&["MV2_SRQ_SIZE"], Derived(queues::shared_depth)),
    (&["MV2_SRQ_LIMIT"], Derived(queues::shared_limit)),
    (&["MV2_PREPOST_DEPTH"], Derived(queues::per_peer_depth)),
    (&["MV2_SRQ_MAX_SIZE"], Same("verbs.shared_max")),
    // Coalescing
    (
        &["btl_openib_use_message_coalescing", "MV2_USE_COALESCE"],
        Derived(|draft, value| switch(draft, "coalesce.max_messages", value, 1)),
    ),
    // Connections
    (&["MV2_ON_DEMAND_THRESHOLD"], Same("job.connect_up_to")),
    // The fast path
    (
        &["btl_openib_eager_rdma_threshold", "MV2_POLLING_SET_THRESHOLD"],
        Same("verbs.fast_path_threshold"),
    ),
    (&["btl_openib_max_eager_rdma"], Same("verbs.fast_path_peers")),
    (&["MV2_POLLING_SET_LIMIT"], Converted("verbs.fast_path_peers", polling_set_limit)),
    (&["btl_openib_eager_rdma_num", "MV2_NUM_RDMA_BUFFER"], Same("verbs.fast_path_slots")),
    (&["MV2_RDMA_FAST_PATH_BUF_SIZE"], Same("verbs.fast_path_frame_size")),
    (
        &["btl_openib_use_eager_rdma", "MV2_USE_RDMA_FAST_PATH"],
        Derived(|draft, value| switch(draft, "verbs.fast_path_peers", value, 0)),
    ),
    // The registration cache
    (&["btl_openib_reg_mru_len", "MV2_NDREG_ENTRIES"], Same("verbs.cache_entries")),
    (&["MV2_NDREG_ENTRIES_MAX"], Derived(most_cache_entries)),
    (&["MV2_DREG_CACHE_LIMIT"], Converted("verbs.cache_size", pages)),
    (
        &["MV2_USE_LAZY_MEM_UNREGISTER"],
        Derived(|draft, value| switch(draft, "verbs.cache_entries", value, 0)),
    ),
    // Queue pairs
    (&["btl_openib_mtu", "MV2_DEFAULT_MTU"], Converted("verbs.mtu", mtu)),
    (&["btl_openib_timeout", "MV2_DEFAULT_TIME_OUT"], Same("verbs.ack_timeout")),
    (&["btl_openib_retry_count", "MV2_DEFAULT_RETRY_COUNT"], Same("verbs.retry_count")),
    (&["btl_openib_rnr_retry", "MV2_DEFAULT_RNR_RETRY"], Same("verbs.rnr_retry")),
    (&["btl_openib_min_rnr_timer", "MV2_DEFAULT_MIN_RNR_TIMER"], Same("verbs.min_rnr_timer")),
    (
        &["btl_openib_service_level", "MV2_DEFAULT_SERVICE_LEVEL"],
        Converted("verbs.service_levels", service_level),
    ),
    (
        &["btl_openib_pkey", "btl_openib_pkey_val", "MV2_DEFAULT_PKEY"],
        Converted("verbs.partition_key", partition_key),
    ),
    (&["btl_openib_gid_index", "MV2_DEFAULT_GID_INDEX"], Same("verbs.gid_index")),
    (&["btl_openib_qp_ous_rd_atom", "MV2_DEFAULT_QP_OUS_RD_ATOM"], Same("verbs.max_reads")),
    (&["btl_openib_max_rdma_dst_ops", "MV2_DEFAULT_MAX_RDMA_DST_OPS"], Same("verbs.max_reads")),
    (&["btl_openib_cq_size", "MV2_DEFAULT_MAX_CQ_SIZE"], Same("verbs.cq_size")),
    (
        &["btl_openib_max_inline_data", "MV2_MAX_INLINE_SIZE"],
        Converted("verbs.inline_size", inline_size),
    ),
    (&["MV2_DEFAULT_MAX_SEND_WQE"], Same("verbs.send_depth")),
    // Connections and waiting
    (&["MV2_USE_RDMA_CM"], Converted("verbs.connect", connector)),
    (&["btl_openib_want_fork_support"], Converted("verbs.fork_support", fork_support)),
    (&["MV2_USE_BLOCKING"], Converted("wait.sleep", boolean)),
    // One-sided operations
    (&["MV2_USE_RDMA_ONE_SIDED"], Converted("window.native", boolean)),
    (&["MV2_PUT_FALLBACK_THRESHOLD"], Same("window.put_threshold")),
    (&["MV2_GET_FALLBACK_THRESHOLD"], Same("window.get_threshold")),
    // Rails and paths
    (&["btl_openib_btls_per_lid", "MV2_NUM_QP_PER_PORT"], Same("verbs.paths_per_port")),
    (&["MV2_SM_SCHEDULING", "MV2_RAIL_SHARING_POLICY"], Converted("rails.policy", rail_policy)),
    (&["MV2_STRIPING_THRESHOLD"], Same("rails.stripe_threshold")),
    (&["MV2_USE_QOS", "MV2_NUM_SLS"], Derived(quality_of_service)),
    // Datagrams
    (&["btl_usnic_sd_num"], Converted("ud.send_depth", unless_by_device)),
    (&["btl_usnic_rd_num"], Converted("ud.receive_depth", unless_by_device)),
    (&["btl_usnic_priority_limit"], Converted("datagram.priority_limit", unless_by_device)),
    (&["btl_usnic_retrans_timeout"], Converted("datagram.retransmit_timeout", microseconds)),
    // Reports
    (&["btl_usnic_stats"], Converted("stats.period", period_in_seconds)),
    (&["btl_usnic_stats_relative"], Converted("stats.relative", boolean)),
];
