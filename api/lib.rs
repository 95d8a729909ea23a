//! Tagged messages and one-sided operations over shared memory, RDMA verbs and UDP.
