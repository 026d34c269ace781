//! Driver functions that exist only to fail with 801, because a client checks at its start that
//! they resolve. They read no arguments, and in C the caller removes them, so none is declared.

#![allow(non_snake_case)]

use std::ffi::c_void;

use super::symbols::Symbol;
use crate::abi::{Code, NOT_SUPPORTED};

macro_rules! refused {
    ($($name:ident)*) => {
        pub static REFUSED: &[Symbol] =
            &[$(Symbol { name: stringify!($name), address: || $name as *const c_void },)*];

        $(
            #[unsafe(no_mangle)]
            extern "C" fn $name() -> Code {
                NOT_SUPPORTED
            }
        )*
    };
}

refused! {
    // NVRTC 13 calls this without checking that it resolved.
    cuGetExportTable

    cuLibraryLoadData cuLibraryLoadFromFile cuLibraryUnload cuLibraryGetKernel cuLinkDestroy
    cuLaunchKernelEx cuLaunchCooperativeKernel

    cuGraphInstantiateWithParams cuGraphExecUpdate_v2 cuGraphNodeSetParams cuGraphNodeFindInClone
    cuGraphChildGraphNodeGetGraph cuGraphReleaseUserObject

    cuGreenCtxCreate cuGreenCtxDestroy cuGreenCtxStreamCreate cuCtxFromGreenCtx
    cuDeviceGetDevResource cuDevResourceGenerateDesc cuDevSmResourceSplitByCount

    cuArray3DCreate_v2 cuArrayDestroy cuMipmappedArrayCreate cuMipmappedArrayDestroy
    cuMipmappedArrayGetLevel cuTexObjectCreate cuTexObjectDestroy cuSurfObjectCreate
    cuSurfObjectDestroy cuGraphicsUnmapResources cuGraphicsUnregisterResource

    cuMulticastCreate cuMulticastAddDevice cuMulticastBindMem cuMulticastUnbind
}
