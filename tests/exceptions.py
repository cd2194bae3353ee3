"""The tests of torch's that `conformance.py` leaves out, each with its reason."""

import re

# Only a test that counts torch's own RRefs may stand here, with its reason and with the test of
# ours for the same property. These still run with direct=False.
NOT_FOR_DIRECT_CALLS = {
    "RpcTest.test_rref_timeout": (
        "It ends by counting the RRefs in torch's table, which a direct remote() is not in.",
        "test_refs.py::test_owner_keeps_a_value_only_while_its_ref_has_a_holder",
    ),
}


# For each reason, patterns for the names of tests that cannot apply to `memmap_rpc.rpc`.
NOT_FOR_OUR_RPC = {
    "TorchScript": """
        Jit.*  trainer_ps_torchscript_functions  op_with_invalid_args  forward_a?sync_script
        remote_module_py_pickle_not_supported_script  send_remote_module_.*_script_not_supported
    """,
    "the legacy profiler": ".*profil.*  .*record_function.*",
    "torch's private names and ids": """
        all_gather_timeout  debug_info  duplicate_name  register_rpc_backend_.*  shutdown_errors
        (ignore_)?rref_leak  rref_context_debug_info  rref_timeout  rref_(get_)?type_.*  rref_str
        local_value_not_on_owner  use_rpc_pickler  use_rref_after_shutdown  wait_all_workers_.*
        wait_all  wait_all_(multiple_call|timeout|raise_in_user_func|raise_in_body)
        infer_backend_from_options  set_and_get_num_worker_threads  send_remote_module_over_the_wire
        autograd_context  clean_context_during_backward  worker_ids_recorded  graph_for_.*
        no_graph_with_.*  (rpc|remote)_complex_args.*
    """,
    "asserting that a backward pass hangs": "backward_unused_send_function",
}


def reason_not_to_replace(test):
    for reason, patterns in NOT_FOR_OUR_RPC.items():
        if re.fullmatch(rf"(\w+\.test_)?({'|'.join(patterns.split())})", test):
            return reason
    return None
