//! The few calls of `libpmix` that Tickwire needs, loaded at run time, behind a safe interface.
//!
//! The layouts and constants are those of `pmix_common.h`, from version 2 on, with one difference: a value
//! has 24 bytes in version 2, and 32 since. Its members are in the same places. So the library's values
//! are read member by member, never as a whole, and a list of directives never has more than one entry.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::mpsc::Sender;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

const LIBRARY_NAMES: [&str; 2] = ["libpmix.so.2", "libpmix.so"];

const SUCCESS: Status = Status(0);
const OPERATION_SUCCEEDED: Status = Status(-157);
const TYPE_MISMATCH: Status = Status(-18);
const TYPE_BOOL: u16 = 1;
const TYPE_STRING: u16 = 3;
const TYPE_UINT16: u16 = 13;
const TYPE_UINT32: u16 = 14;
const SCOPE_GLOBAL: u8 = 3;

/// Stands for the whole job where a rank is asked for.
pub(super) const RANK_WILDCARD: u32 = u32::MAX - 1;

/// A `pmix_status_t`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct Status(c_int);

impl Status {
    fn result(self) -> Result<(), Status> {
        if self == SUCCESS { Ok(()) } else { Err(self) }
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

#[repr(C)]
union Data {
    flag: bool,
    string: *const c_char,
    uint16: u16,
    uint32: u32,
    whole: [u64; 3],
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

impl Value {
    /// # Safety
    /// `value` is null, or points to a value of any version's size whose `kind` names the member that is set.
    unsafe fn number(value: *const Self) -> Result<u32, Status> {
        // SAFETY: only members that every version has are read, and no reference to the whole is made.
        unsafe {
            match (!value.is_null()).then(|| (*value).kind) {
                Some(TYPE_UINT16) => Ok((*value).data.uint16.into()),
                Some(TYPE_UINT32) => Ok((*value).data.uint32),
                _ => Err(TYPE_MISMATCH),
            }
        }
    }

    /// # Safety
    /// As for [`number`](Self::number).
    unsafe fn text(value: *const Self) -> Result<String, Status> {
        // SAFETY: as in `number`. A string that is not null ends in a zero.
        unsafe {
            if value.is_null() || (*value).kind != TYPE_STRING || (*value).data.string.is_null() {
                return Err(TYPE_MISMATCH);
            }
            Ok(CStr::from_ptr((*value).data.string).to_string_lossy().into_owned())
        }
    }
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

const _: () =
    assert!(size_of::<Process>() == 260 && size_of::<Value>() == 32 && size_of::<Info>() == 552);

type Fenced = unsafe extern "C" fn(Status, *mut c_void);
type Fetched = unsafe extern "C" fn(Status, *const Value, *mut c_void);

#[derive(Clone, Copy)]
struct Functions {
    init: unsafe extern "C" fn(*mut Process, *const Info, usize) -> Status,
    finalize: unsafe extern "C" fn(*const Info, usize) -> Status,
    abort: unsafe extern "C" fn(c_int, *const c_char, *const Process, usize) -> Status,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> Status,
    commit: unsafe extern "C" fn() -> Status,
    fence_nb: unsafe extern "C" fn(
        *const Process,
        usize,
        *const Info,
        usize,
        Fenced,
        *mut c_void,
    ) -> Status,
    get: unsafe extern "C" fn(
        *const Process,
        *const c_char,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> Status,
    get_nb: unsafe extern "C" fn(
        *const Process,
        *const c_char,
        *const Info,
        usize,
        Fetched,
        *mut c_void,
    ) -> Status,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
}

impl Functions {
    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: libpmix's initialisers have no preconditions. Its plug-ins need its symbols to be global.
        let open = |name| unsafe { Library::open(Some(name), RTLD_NOW | RTLD_GLOBAL) };
        let library =
            open(LIBRARY_NAMES[0]).or_else(|error| open(LIBRARY_NAMES[1]).map_err(|_| error))?;
        // Never unloaded: it starts a thread, and the pointers below must stay valid.
        let library = std::mem::ManuallyDrop::new(library);
        // SAFETY: each field's type is the standard's prototype of the function named.
        unsafe {
            Ok(Self {
                init: *library.get(b"PMIx_Init")?,
                finalize: *library.get(b"PMIx_Finalize")?,
                abort: *library.get(b"PMIx_Abort")?,
                put: *library.get(b"PMIx_Put")?,
                commit: *library.get(b"PMIx_Commit")?,
                fence_nb: *library.get(b"PMIx_Fence_nb")?,
                get: *library.get(b"PMIx_Get")?,
                get_nb: *library.get(b"PMIx_Get_nb")?,
                error_string: *library.get(b"PMIx_Error_string")?,
            })
        }
    }
}

/// A fence's arguments, which the library may read until it calls back.
struct PendingFence {
    job: Process,
    collect: Info,
    done: Sender<Result<(), Status>>,
}

/// A rank and what was fetched from it.
pub(super) type Answer = (u32, Result<String, Status>);

/// A get's arguments, which the library may read until it calls back.
struct PendingGet {
    process: Process,
    key: CString,
    done: Sender<Answer>,
}

/// A connection to the launcher's PMIx server. Only `start_fence` and `start_get` are sure not to block.
#[derive(Clone, Copy)]
pub(super) struct Client {
    functions: Functions,
    me: Process,
}

impl Client {
    /// Loads the library and connects. The error says what to do about it.
    pub(super) fn connect() -> Result<Self, String> {
        let functions = Functions::load().map_err(|error| {
            format!("cannot load libpmix ({error}): install it, or add the directory of the launcher's copy to LD_LIBRARY_PATH")
        })?;
        let mut client = Self { functions, me: Process { namespace: [0; 256], rank: 0 } };
        // SAFETY: `me` is writable, and the list of directives is empty.
        let status = unsafe { (client.functions.init)(&mut client.me, ptr::null(), 0) };
        status.result().map_err(|status| {
            let cause = client.describe(status);
            format!("cannot reach its server ({cause}): if the launcher has its own libpmix, add that directory to LD_LIBRARY_PATH")
        })?;
        Ok(client)
    }

    pub(super) fn rank(&self) -> u32 {
        self.me.rank
    }

    pub(super) fn describe(&self, status: Status) -> String {
        // SAFETY: the library returns a static string for every status, known or not.
        unsafe { CStr::from_ptr((self.functions.error_string)(status)) }
            .to_string_lossy()
            .into_owned()
    }

    /// Reads a number that the launcher provided at the start.
    pub(super) fn number(&self, rank: u32, key: &CStr) -> Result<u32, Status> {
        let mut value = ptr::null_mut();
        // SAFETY: all arguments outlive this blocking call.
        unsafe {
            (self.functions.get)(
                &Process { rank, ..self.me },
                key.as_ptr(),
                ptr::null(),
                0,
                &mut value,
            )
        }
        .result()?;
        // SAFETY: on success `value` is null or ours, from `malloc`.
        unsafe {
            let number = Value::number(value);
            libc::free(value.cast());
            number
        }
    }

    pub(super) fn put(&self, key: &CStr, text: &CStr) -> Result<(), Status> {
        let mut value = Value { kind: TYPE_STRING, data: Data { whole: [0; 3] } };
        value.data.string = text.as_ptr();
        // SAFETY: the library copies the key and the value before it returns.
        unsafe { (self.functions.put)(SCOPE_GLOBAL, key.as_ptr(), &mut value) }.result()
    }

    pub(super) fn commit(&self) -> Result<(), Status> {
        // SAFETY: the call has no arguments.
        unsafe { (self.functions.commit)() }.result()
    }

    /// Starts a fence of the whole job that brings what was committed to every host's server.
    pub(super) fn start_fence(&self, done: Sender<Result<(), Status>>) {
        unsafe extern "C" fn finish(status: Status, pending: *mut c_void) {
            // SAFETY: this is the box made below, and it comes back once.
            let pending = unsafe { Box::from_raw(pending.cast::<PendingFence>()) };
            let _ = pending.done.send(if status == OPERATION_SUCCEEDED {
                Ok(())
            } else {
                status.result()
            });
        }
        const COLLECT: &[u8] = b"pmix.collect";
        let mut collect = Info {
            key: [0; 512],
            flags: 0,
            value: Value { kind: TYPE_BOOL, data: Data { whole: [0; 3] } },
        };
        collect.key[..COLLECT.len()].copy_from_slice(COLLECT);
        collect.value.data.flag = true;
        let pending = Box::into_raw(Box::new(PendingFence {
            job: Process { rank: RANK_WILDCARD, ..self.me },
            collect,
            done,
        }));
        // SAFETY: the arguments live until `finish`, which the library calls if and only if it returns success.
        unsafe {
            let (job, collect) = (&raw const (*pending).job, &raw const (*pending).collect);
            let status = (self.functions.fence_nb)(job, 1, collect, 1, finish, pending.cast());
            if status != SUCCESS {
                finish(status, pending.cast());
            }
        }
    }

    /// Starts fetching a string of `rank`'s. No answer comes until that rank has committed something.
    pub(super) fn start_get(&self, rank: u32, key: CString, done: Sender<Answer>) {
        unsafe extern "C" fn finish(status: Status, value: *const Value, pending: *mut c_void) {
            // SAFETY: this is the box made below, and it comes back once.
            let pending = unsafe { Box::from_raw(pending.cast::<PendingGet>()) };
            // SAFETY: on success `value` is null or valid during this call.
            let text = status.result().and_then(|()| unsafe { Value::text(value) });
            let _ = pending.done.send((pending.process.rank, text));
        }
        let pending =
            Box::into_raw(Box::new(PendingGet { process: Process { rank, ..self.me }, key, done }));
        // SAFETY: the arguments live until `finish`, which the library calls if and only if it returns success.
        unsafe {
            let (process, key) = (&raw const (*pending).process, (*pending).key.as_ptr());
            let status =
                (self.functions.get_nb)(process, key, ptr::null(), 0, finish, pending.cast());
            if status != SUCCESS {
                finish(status, ptr::null(), pending.cast());
            }
        }
    }

    pub(super) fn abort(&self, code: u8) {
        // SAFETY: the message is static, and an empty list of processes means the whole job.
        unsafe {
            (self.functions.abort)(code.into(), c"the job was aborted".as_ptr(), ptr::null(), 0)
        };
    }

    pub(super) fn finalize(&self) -> Result<(), Status> {
        // SAFETY: the list of directives is empty. Later calls fail with a status.
        unsafe { (self.functions.finalize)(ptr::null(), 0) }.result()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A `pmix_value_t` of version 2.
    #[repr(C)]
    struct Short(u16, [usize; 2]);

    #[test]
    fn the_shorter_values_of_version_2_are_read() {
        // On the heap, where the address sanitizer sees a read past the end.
        let number = Box::new(Short(TYPE_UINT32, [usize::MAX; 2]));
        let text = Box::new(Short(TYPE_STRING, [c"word".as_ptr().expose_provenance(), 0]));
        let [number, text] = [&number, &text].map(|short| ptr::from_ref(&**short).cast::<Value>());
        // SAFETY: each is a value of version 2 whose kind is right, or null.
        unsafe {
            assert_eq!(Value::number(number), Ok(u32::MAX));
            assert_eq!(Value::text(text).as_deref(), Ok("word"));
            assert_eq!(Value::text(number), Err(TYPE_MISMATCH));
            assert_eq!(Value::number(ptr::null()), Err(TYPE_MISMATCH));
        }
    }
}
