"""The newest tested release of each package, and the fingerprints of what each patch depends on there.

tools/fingerprints.py writes this file, except for the version of Python. engine/untested.py reads it.
"""

# fmt: off
TESTED = {
    "Python": "3.15",
    "torch": "2.16",
    "transformers": "5.27",
    "diffusers": "0.43",
    "accelerate": "1.16",
    "peft": "0.22",
    "triton": "3.9",
    "torchrec": "1.9"
}
FINGERPRINTS: dict[str, list[str]] = {
    "import-order": [],
    "late-imports": [],
    "unseen-by-dynamo": [
        "torch._dynamo.convert_frame:CatchErrorsWrapper.__call__ 6ca9fbe2432b",
        "torch._dynamo.symbolic_convert:InliningInstructionTranslator._load_global 2b27399ebeb3",
        "torch._dynamo.symbolic_convert:InliningInstructionTranslator.get_globals_source_and_value f92b1b104535",
        "torch._dynamo.trace_rules:_recompile_re 38dd61019fbe",
        "torch._dynamo.variables.functions:UserFunctionVariable.get_code 301a87b65feb"
    ],
    "helpers": [],
    "helpers-in-thread-pool": [],
    "mock-patch": [],
    "second-thread": [
        "torch._dynamo.eval_frame:OptimizeContext.__init__ b60ee4ffd4c8",
        "torch._dynamo.mutation_guard:install_generation_tagging_init 6c15831f587a"
    ],
    "dynamo-sees-originals": [
        "torch._dynamo.guards:GuardBuilder.get dcc2b6dab6c2",
        "torch._dynamo.guards:GuardBuilder.get_guard_manager_from_source 91c330cb23e6",
        "torch._dynamo.trace_rules:_builtin_function_ids b4525ab213b6",
        "torch._dynamo.utils:get_custom_getattr d0e623030f8e",
        "torch._dynamo.variables.builder:SourcelessBuilder.create 0d712ed329a3",
        "torch._dynamo.variables.builder:VariableBuilder.__call__ 2e505efe0990",
        "torch._dynamo.variables.misc:SuperVariable._resolved_getattr_and_source 9ad8c28ad368",
        "torch._dynamo.variables.user_defined:UserDefinedClassVariable.lookup_cls_mro_attr 86b5c243eb79",
        "torch._dynamo.variables.user_defined:UserDefinedObjectVariable._getattr_static 41b3ef5884c5",
        "torch._dynamo.variables.user_defined:UserDefinedObjectVariable.lookup_class_mro_attr 40b77c559048"
    ],
    "python-rewinds": [
        "torch._dynamo.convert_frame:preserve_global_state c3cc8b38cf34"
    ],
    "checked-compiles": [
        "torch._dynamo.convert_frame:_compile a6d009f2498e",
        "torch._dynamo.distributed:get_compile_pg da7291760419",
        "torch._dynamo.guards:CheckFunctionManager.id_ref 7901804831e7",
        "torch._dynamo.guards:GuardBuilder.get dcc2b6dab6c2",
        "torch._dynamo.guards:_get_closure_vars b18deb48dc85",
        "torch._dynamo.output_graph:OutputGraph.call_user_compiler 072bf524ddcb",
        "torch._dynamo.variables.builder:VariableBuilder.__call__ 2e505efe0990",
        "torch._guards:GuardsSet.add 171260cd78d6"
    ],
    "background-worker": [
        "torch._dynamo.convert_frame:CatchErrorsWrapper.__call__ 6ca9fbe2432b",
        "torch._dynamo.convert_frame:CatchErrorsWrapper.__init__ ecb4ba0303d7",
        "torch._dynamo.convert_frame:ConvertFrameAssert.__call__ 3e8a77284208",
        "torch._dynamo.guards:CheckFunctionManager.invalidate f3a55b12f3db",
        "torch._dynamo.variables.builder:safe_has_grad 8c003b40b6af",
        "torch._dynamo.variables.ctx_manager:CatchWarningsCtxManagerVariable.enter c70a0117c929",
        "torch._dynamo.variables.ctx_manager:SDPAKernelVariable.enter fccb26060519",
        "torch._dynamo.variables.functions:invoke_and_store_as_constant c7c8c235c7bc",
        "torch._dynamo.variables.torch:TorchInGraphFunctionVariable.call_function c14d7ece071a",
        "torch._dynamo:reset 6160890814c9",
        "torch._dynamo:reset_code_caches ee32958927e8",
        "torch._subclasses.meta_utils:safe_grad 0ab3e306e1f4"
    ],
    "background-backward": [
        "torch._functorch._aot_autograd.runtime_wrappers:RuntimeWrapper.post_compile 2459a606ac93"
    ],
    "background-flex": [
        "torch.nn.attention.flex_attention:flex_attention 4aa0e2a0aa19",
        "torch.utils.checkpoint:CheckpointFunction.forward 10d2a2f485bc",
        "torch.utils.checkpoint:_CheckpointFrame.__init__ d40cd7641a79"
    ],
    "background-compile": [
        "torch._dynamo.convert_frame:CatchErrorsWrapper.__init__ ecb4ba0303d7"
    ],
    "steady-compiles": [],
    "autograd-thread": [
        "torch.autograd.graph:_engine_run_backward 9963ba11d96a"
    ],
    "fx-hooks": [
        "torch.fx._symbolic_trace:Tracer.__init__ 1e8dc9855e96",
        "torch.fx._symbolic_trace:Tracer.trace cdd967a59bad",
        "torch.fx._symbolic_trace:_PatchedFnDel.patch a39167711de2",
        "torch.fx._symbolic_trace:_PatchedFnDel.revert bb7dc3ac1f86",
        "torch.fx._symbolic_trace:_PatchedFnSetAttr.patch c92a178eb95c",
        "torch.fx._symbolic_trace:_PatchedFnSetAttr.revert 96b57bebd08c",
        "torch.fx._symbolic_trace:_PatchedFnSetItem.patch a39167711de2",
        "torch.fx._symbolic_trace:_PatchedFnSetItem.revert 9452c2524861",
        "torch.fx._symbolic_trace:_Patcher.__init__ 13a4ab2cfa5f",
        "torch.fx._symbolic_trace:_Patcher.patch 5519d334beab",
        "torch.fx._symbolic_trace:_Patcher.patch_method 433fb0f55bd7",
        "torch.fx._symbolic_trace:_Patcher.reapply_all_patches 5b1d1ff007e5",
        "torch.fx._symbolic_trace:_Patcher.revert_all_patches e3e37bfe27e1",
        "torch.fx._symbolic_trace:_Patcher.visit_once 74169aecd44e",
        "torch.fx._symbolic_trace:_autowrap_check 184ede7e278a",
        "torch.fx._symbolic_trace:_create_wrapped_func ae115471fd92",
        "torch.fx._symbolic_trace:_find_proxy 45de1cdd5f8a",
        "torch.fx._symbolic_trace:_maybe_revert_all_patches dc0efd8cd0a0",
        "torch.fx._symbolic_trace:_new_patcher 43de91e62221",
        "torch.fx._symbolic_trace:_patch_wrapped_functions 007522e1860d"
    ],
    "fx-constant-names": [
        "torch.fx._symbolic_trace:Tracer.get_fresh_qualname 7f5c0eaea4a8"
    ],
    "graph-code": [
        "torch.fx.graph:Graph.python_code 994ea44a20ce",
        "torch.fx.graph_module:_EvalCacheLoader._get_key b69fbc6ba3fc"
    ],
    "graph-unpickling": [
        "torch.fx.graph_module:_deserialize_graph_module 5e316fceadb7"
    ],
    "make-fx-state": [
        "torch.fx.experimental.proxy_tensor:_set_make_fx_tracer 937d6c26061a"
    ],
    "node-metadata": [
        "torch._higher_order_ops.flex_attention:FlexAttentionAutogradOp.forward a52ffb24bc90",
        "torch.fx.traceback:_get_current_annotation a4773452f35d",
        "torch.fx.traceback:_is_preserving_node_seq_nr 500c34d1a441",
        "torch.fx.traceback:_mark_autograd_backward d4a05fd20d6c",
        "torch.fx.traceback:_preserve_node_seq_nr 11e86057f081",
        "torch.fx.traceback:_reset_autograd_backward 45174d1efcd9",
        "torch.fx.traceback:_set_autograd_backward 2445ee4f2e50",
        "torch.fx.traceback:annotate 8428cc916a63",
        "torch.fx.traceback:format_stack d87fc1fdf8c7",
        "torch.fx.traceback:get_current_meta cd3aee3e95de",
        "torch.fx.traceback:get_current_replay_node 1f9e34dbc403",
        "torch.fx.traceback:has_preserved_node_meta 7a34c94d9839",
        "torch.fx.traceback:preserve_node_meta 9126fc7959ef",
        "torch.fx.traceback:reset_grad_fn_seq_nr 05f7aab67d07",
        "torch.fx.traceback:set_current_meta 458880ff23ad",
        "torch.fx.traceback:set_current_replay_node 061c32e7313e",
        "torch.fx.traceback:set_grad_fn_seq_nr ffa99bfa6faa",
        "torch.fx.traceback:set_stack_trace f2274a85b63c"
    ],
    "dispatch-state": [
        "torch._library.fake_impl:get_none 557d0696fa4e",
        "torch._library.fake_impl:set_ctx_getter dd8cd87029be",
        "torch._ops:mode_stack_state_for_pre_dispatch af323707b80a",
        "torch.utils._python_dispatch:TorchDispatchMode.__enter__ 8c99923fac07",
        "torch.utils._python_dispatch:TorchDispatchMode.__exit__ 507f9a2d60eb",
        "torch.utils._python_dispatch:TorchDispatchMode.__init__ 6de6d2de964d",
        "torch.utils._python_dispatch:TorchDispatchMode._lazy_init_old_dispatch_mode_flags 4593641a68b8",
        "torch.utils._python_dispatch:_set_in_torch_dispatch_mode 6354c4f499f9",
        "torch.utils._python_dispatch:is_in_any_mode_without_ignore_compile_internals 436af953c27c",
        "torch.utils._python_dispatch:is_in_torch_dispatch_mode 6fdc5b4b29f0"
    ],
    "dispatch-cache": [
        "torch._ops:OpOverload._get_dispatch b6bda52e3e4f",
        "torch._ops:get_cached_ops f9e15fe09749"
    ],
    "operator-lookup": [
        "torch._ops:OpOverloadPacket.__getattr__ 3f415ed021f4",
        "torch._ops:_OpNamespace.__getattr__ 1305488e6feb",
        "torch._ops:_Ops.__getattr__ 82443cbe61c7"
    ],
    "graph-module-state": [
        "torch.fx._lazy_graph_module:_force_skip_lazy_graph_module 35ceaa34c51a",
        "torch.fx._lazy_graph_module:_get_graph_module_cls 2dede867e7e5",
        "torch.fx._lazy_graph_module:_use_lazy_graph_module 0793a2742d0f",
        "torch.fx.graph_module:GraphModule.recompile 05bb459fce74",
        "torch.fx.graph_module:_forward_from_src 05e5d4c83a50",
        "torch.fx.graph_module:reduce_graph_module f443b853e4ef"
    ],
    "config-from-main": [
        "torch.utils._config_module:ConfigModule.__delattr__ 6eabb2a7b144",
        "torch.utils._config_module:ConfigModule.__getattr__ 304dd87bc43b",
        "torch.utils._config_module:ConfigModule.__setattr__ 962c92512361",
        "torch.utils._config_module:ConfigModule._get_dict c9e783c8d3c9",
        "torch.utils._config_module:ConfigModule._resolve_patch_changes ba7a9fc621d8",
        "torch.utils._config_module:ConfigModule._restore_user_overrides 0372e37504b1",
        "torch.utils._config_module:ConfigModule.get_hash 0f97e68a803a",
        "torch.utils._config_module:ConfigModule.patch 5e8483de98ef",
        "torch.utils._config_module:_ImplicationConfigModule.__setattr__ 2c30838562f4",
        "torch.utils._config_module:_ImplicationConfigPatch.__enter__ 765b4d1d8b01",
        "torch.utils._config_module:_ImplicationConfigPatch.__exit__ 58f9fb4b9a51",
        "torch.utils._config_module:install_config_module fae067d627cc"
    ],
    "config-in-dynamo": [
        "torch._dynamo.utils:disable_cache_limit a55277c9d707",
        "torch._guards:compile_context 86b0c1644f82",
        "torch._higher_order_ops.utils:_set_compilation_env 92d7e12e5a2d",
        "torch:use_deterministic_algorithms 8f474f1dd552"
    ],
    "config-in-export": [
        "torch.export._trace:_disable_custom_triton_op_functional_decomposition e6f3e39d88d8"
    ],
    "call-flags": [
        "torch._dynamo.convert_frame:ConvertFrameAssert.__call__ 3e8a77284208",
        "torch._dynamo.decorators:ErrorOnGraphBreakDecoratorContextManager.__enter__ d32981610913",
        "torch._dynamo.decorators:ErrorOnGraphBreakDecoratorContextManager.__exit__ 3c4a5e7332c7",
        "torch._dynamo.eval_frame:_is_in_optimized_module 30b059cef373",
        "torch._dynamo.eval_frame:_set_in_optimized_module 5945d1d9026c",
        "torch._dynamo.utils:_get_cudagraph_override 628a5123e211",
        "torch._dynamo.utils:_get_error_on_graph_break 2ec570f2fd32",
        "torch._dynamo.utils:_set_cudagraph_override 996cd7358ba5",
        "torch._dynamo.utils:_set_error_on_graph_break 68e5aeab07a0"
    ],
    "shared-decorators": [
        "torch._dynamo.decorators:CudagraphOverrideContextManager.__enter__ fe157e66b840",
        "torch._dynamo.decorators:CudagraphOverrideContextManager.__exit__ 0522399fa25d",
        "torch._dynamo.decorators:ErrorOnGraphBreakDecoratorContextManager.__enter__ d32981610913",
        "torch._dynamo.decorators:ErrorOnGraphBreakDecoratorContextManager.__exit__ 3c4a5e7332c7",
        "torch._dynamo.utils:_get_cudagraph_override 628a5123e211",
        "torch._dynamo.utils:_get_error_on_graph_break 2ec570f2fd32",
        "torch._dynamo.utils:_set_cudagraph_override 996cd7358ba5",
        "torch._dynamo.utils:_set_error_on_graph_break 68e5aeab07a0"
    ],
    "skip-rules": [
        "torch._dynamo.trace_rules:_force_inline 41599db54a54",
        "torch._dynamo.trace_rules:check_verbose 8d7dcdadec69"
    ],
    "export-compile-lock": [
        "torch._dynamo.convert_frame:CatchErrorsWrapper.__call__ 6ca9fbe2432b",
        "torch._dynamo.convert_frame:fullgraph_capture 546e163ea6b1",
        "torch._dynamo.guards:CheckFunctionManager.__init__ 7f668a06a6df",
        "torch._dynamo:reset 6160890814c9",
        "torch._dynamo:reset_code_caches ee32958927e8"
    ],
    "seed-watch": [
        "torch.cuda.random:get_rng_state 811df252ddee",
        "torch.cuda.random:initial_seed 9fd3e0ab2f25",
        "torch.cuda.random:manual_seed 70c4640163e1",
        "torch.cuda.random:manual_seed_all f73eead8dd40",
        "torch.random:get_rng_state 77a54fab6c49",
        "torch.random:initial_seed 6b1635bac955",
        "torch.random:manual_seed b28106f97573"
    ],
    "unseeded-streams": [
        "torch._dynamo.convert_frame:ConvertFrameAssert.__call__ 3e8a77284208",
        "torch._dynamo.convert_frame:fullgraph_capture 546e163ea6b1",
        "torch._dynamo.convert_frame:preserve_global_state c3cc8b38cf34",
        "torch._dynamo.utils:preserve_rng_state 6106c386b797"
    ],
    "own-streams": [
        "torch._prims.rng_prims:_impl_graphsafe_rng ebff0617685a",
        "torch._prims.rng_prims:register_run_and_save_rng_state_op.<locals>.impl_cpu 29d49e38d8f1",
        "torch._prims.rng_prims:register_run_and_save_rng_state_op.<locals>.impl_cuda f67f67616972",
        "torch._prims.rng_prims:register_run_with_rng_state_op.<locals>.impl_cpu 777e2bf53f53",
        "torch._prims.rng_prims:register_run_with_rng_state_op.<locals>.impl_cuda 54c76be4c9c4",
        "torch.accelerator.random:get_rng_state 535e0268d06f",
        "torch.accelerator.random:initial_seed 77f86cf02dad",
        "torch.cuda.graphs:CUDAGraph.capture_begin 20ee24e2e946",
        "torch.cuda.graphs:CUDAGraph.replay a871f75d2ac0",
        "torch.cuda.random:get_rng_state 811df252ddee",
        "torch.cuda.random:initial_seed 9fd3e0ab2f25",
        "torch.cuda.random:manual_seed 70c4640163e1",
        "torch.cuda.random:manual_seed_all f73eead8dd40",
        "torch.cuda.random:seed 113410e8ed2d",
        "torch.cuda.random:seed_all be9a2b3db51d",
        "torch.cuda.random:set_rng_state f8425fdfb75f",
        "torch.cuda:_get_generator 33fccf4464ca",
        "torch.cuda:_lazy_call 674ff877413d",
        "torch.cuda:_set_rng_state_offset 047f6f3338cb",
        "torch.random:_manual_seed_impl 35c1380b37fb",
        "torch.random:fork_rng ec32dfb4a476",
        "torch.random:get_rng_state 77a54fab6c49",
        "torch.random:initial_seed 6b1635bac955",
        "torch.random:manual_seed b28106f97573",
        "torch.random:seed ad39c35f28d0",
        "torch.random:set_rng_state e0a17c8f4510"
    ],
    "streams-in-checkpoints": [
        "torch.utils.checkpoint:CheckpointFunction.backward 7949ce187b95",
        "torch.utils.checkpoint:CheckpointFunction.forward 10d2a2f485bc",
        "torch.utils.checkpoint:_checkpoint_without_reentrant_generator_impl 20484fe8ce7d"
    ],
    "streams-in-inductor": [
        "torch._inductor.inductor_prims:_reserve_rng_state 5aa24396f455"
    ],
    "thread-streams": [
        "torch._guards:CompileContext.try_get 24c2c9999fda",
        "torch._guards:TracingContext.try_get 0afcb3ec07a4"
    ],
    "random-streams": [
        "torch._dynamo.convert_frame:CatchErrorsWrapper.__call__ 6ca9fbe2432b",
        "torch._dynamo.convert_frame:preserve_global_state c3cc8b38cf34"
    ],
    "compile-once": [
        "torch._dynamo.cache_size:compute_cache_size 4736b00f2cba",
        "torch._dynamo.convert_frame:CatchErrorsWrapper.__call__ 6ca9fbe2432b",
        "torch._dynamo.convert_frame:ConvertFrameAssert.__call__ 3e8a77284208",
        "torch._dynamo.guards:CheckFunctionManager.invalidate f3a55b12f3db"
    ],
    "dict-snapshots": [
        "torch._dynamo.variables.dicts:SideEffectsProxyDict.get_value___dict__ 7aa028ee5721"
    ],
    "changed-containers": [
        "torch._dynamo.convert_frame:ConvertFrameAssert.__call__ 3e8a77284208",
        "torch._dynamo.variables.builder:VariableBuilder.__call__ 2e505efe0990"
    ],
    "imports-in-compiles": [
        "torch._dynamo.convert_frame:CatchErrorsWrapper.__call__ 6ca9fbe2432b",
        "torch._dynamo.symbolic_convert:InstructionTranslatorBase.IMPORT_NAME d1ceaea6af35",
        "torch._dynamo.symbolic_convert:_import_module f97ab414ef6b"
    ],
    "reset-backends": [
        "torch._dynamo.eval_frame:_reset_guarded_backend_cache 67a1cc486e6f",
        "torch._dynamo:reset 6160890814c9"
    ],
    "global-settings": [
        "torch._dynamo.convert_frame:ConvertFrameAssert.__call__ 3e8a77284208",
        "torch._dynamo.convert_frame:fullgraph_capture 546e163ea6b1",
        "torch._dynamo.convert_frame:preserve_global_state c3cc8b38cf34",
        "torch.backends.cuda:cuBLASModule.__setattr__ ede721db5f97",
        "torch:set_default_dtype ae4d8455dc0e",
        "torch:set_default_tensor_type ed4acb3e97a2",
        "torch:set_deterministic_debug_mode 30a42984baf4",
        "torch:set_float32_matmul_precision d9104bcd1197",
        "torch:use_deterministic_algorithms 8f474f1dd552"
    ],
    "inductor-first-use": [
        "torch._inductor.pattern_matcher:init_once_fakemode 5ee8c9b12f7a"
    ],
    "inductor-lowering": [
        "torch._inductor.graph:GraphLowering.codegen f97b2955f4ec",
        "torch._inductor.graph:GraphLowering.run 188e56a9bc1a"
    ],
    "late-pools": [
        "torch._inductor.async_compile:AsyncCompile.pool 1511b022669b",
        "torch._inductor.async_compile:AsyncCompile.thread_pool 15ede8de3e44",
        "torch._inductor.select_algorithm:AlgorithmSelectorCache.make_precompile_fn 3541939f67df"
    ],
    "aot-switches": [
        "torch._functorch._aot_autograd.graph_capture_wrappers:create_functional_call 77ac0539e5a5",
        "torch._functorch._aot_autograd.graph_capture_wrappers:create_joint d40638a77237",
        "torch._functorch._aot_autograd.logging_utils:setup_stacktrace_preservation_hooks f712499a680f",
        "torch.fx.experimental.proxy_tensor:get_proxy_mode 88280131414a"
    ],
    "external-objects": [
        "torch._dynamo.graph_bytecode_inputs:UserObjectRegistry.__init__ 808a6364c6bc",
        "torch._dynamo.graph_bytecode_inputs:UserObjectRegistry.install 9f62af1b87ea",
        "torch._dynamo.graph_bytecode_inputs:get_external_object_by_index 7665106beaab",
        "torch._dynamo.graph_bytecode_inputs:register_graph_created_object b30dd9863ae4",
        "torch._dynamo.graph_bytecode_inputs:reset_user_object_tracking 2f5b64e74ec1",
        "torch._dynamo.graph_bytecode_inputs:set_external_object_by_index 7041bf0d3cec",
        "torch._dynamo.graph_bytecode_inputs:stash_graph_created_object 1d60a0ee2546",
        "torch._dynamo.graph_bytecode_inputs:store_user_object_weakrefs 54584e3efd19",
        "torch._functorch._aot_autograd.runtime_wrappers:RuntimeWrapper.post_compile 2459a606ac93",
        "torch._functorch._aot_autograd.runtime_wrappers:_AOTDispatchAutogradFunctionFactory.build e8f41f6f790d",
        "torch._functorch._aot_autograd.runtime_wrappers:_snapshot_external_objects 951af070bfa3"
    ],
    "backward-once": [
        "torch._functorch._aot_autograd.runtime_wrappers:RuntimeWrapper.post_compile 2459a606ac93",
        "torch._functorch._aot_autograd.runtime_wrappers:_AOTDispatchAutogradFunctionFactory.build e8f41f6f790d"
    ],
    "shared-autocast": [
        "torch.amp.autocast_mode:autocast.__enter__ d20effeb7665",
        "torch.amp.autocast_mode:autocast.__exit__ 28922c70b0e8",
        "torch.amp.autocast_mode:autocast_decorator 19bc8b12d1af"
    ],
    "profiler-labels": [
        "torch.autograd.profiler:record_function.__enter__ f2aa2a611997"
    ],
    "one-profile": [
        "torch.autograd.profiler:profile.__enter__ fac1ef9ac0d8",
        "torch.autograd.profiler:profile.__exit__ 54710d711540",
        "torch.profiler.profiler:profile.start d5ad409eb5e4",
        "torch.profiler.profiler:profile.stop 1480ad2bc041"
    ],
    "hook-numbers": [
        "torch.utils.hooks:RemovableHandle.__init__ c7a456219d8d",
        "torch.utils.hooks:RemovableHandle.__setstate__ daf08d3fd455"
    ],
    "export-state": [
        "torch.export._trace:_export 1d572d52e2cf",
        "torch.export._trace:_export 378f2d186758",
        "torch.export._trace:_export_for_training 378f2d186758",
        "torch.export._trace:_export_for_training dd49d9333e0e",
        "torch.export._trace:_get_module_call_graph 4a474c47e92d",
        "torch.export._trace:_ignore_backend_decomps b51deac17210",
        "torch.export._trace:_log_export_wrapper 4c2d46813e08",
        "torch.export._trace:_make_module_call_graph 58c090c2ecfb",
        "torch.export._trace:_temp_disable_texpr_fuser 0cf8d8dd63d7",
        "torch.fx.experimental.proxy_tensor:_ModuleStackTracer.trace db9d9836a421"
    ],
    "buffer-hooks": [
        "torch.nn.modules.module:Module.register_buffer cce9ffb0da6d"
    ],
    "export-builtins": [
        "torch._export.non_strict_utils:_override_builtin_ops b7dd62463b04"
    ],
    "export-load": [
        "torch._export.serde.serialize:GraphModuleDeserializer.deserialize bc8c63fc1d07",
        "torch._export.serde.serialize:_reconstruct_fake_tensor f849dce8a7f2"
    ],
    "export-save": [
        "torch._export.serde.serialize:serialize_torch_artifact 395d75ea21c5"
    ],
    "export-keeps-caches": [
        "torch._dynamo.functional_export:_dynamo_graph_capture_for_export b0d707dc39cf",
        "torch._dynamo.pgo:reset_code_state e8e335d608dc",
        "torch._dynamo.symbolic_convert:TensorifyState.clear bbe700073d9e"
    ],
    "operator-kernels": [
        "torch._ops:OperatorBase.py_impl 1413c5c08a3c",
        "torch._subclasses.fake_impls:_deregister_op_impl f23f3e6643a5",
        "torch._subclasses.fake_impls:_is_op_registered_to_fake_rule 9f561ec2ed1b",
        "torch._subclasses.fake_impls:dispatch_to_op_implementations_dict 13e487ba47dd",
        "torch._subclasses.fake_impls:register_op_impl d0ca68b9ff3a",
        "torch.export.exported_program:_override_composite_implicit_decomp d59bf9586b1d"
    ],
    "torchscript-turns": [
        "torch.jit._script:script b0dd988022c3",
        "torch.jit._serialization:load f8f6b964bf70",
        "torch.jit._trace:trace_module 8e22907ffeb2"
    ],
    "onnx-torchscript": [
        "torch.onnx._internal.torchscript_exporter.utils:_export 9cf1edb8e57a"
    ],
    "onnx-flag": [
        "torch.onnx._internal.exporter._flags:set_onnx_exporting_flag 6b921011ee37"
    ],
    "onnx-translation": [
        "torch.onnx._internal.exporter._core:_exported_program_to_onnx_program 9109a1ed84c0"
    ],
    "fork-child": [],
    "switch-interval": [
        "torch._guards:compile_context 86b0c1644f82"
    ],
    "source-parsing": [],
    "frame-evaluator": [
        "torch._dynamo.eval_frame:_TorchDynamoContext.__init__ b95fa1615096"
    ],
    "sparse-checks": [
        "torch.sparse:check_sparse_tensor_invariants.__enter__ 17d65782a2d4",
        "torch.sparse:check_sparse_tensor_invariants.__exit__ 0f9b78223e31"
    ],
    "extension-builds": [
        "torch.utils._cpp_extension_versioner:ExtensionVersioner.get_version 5b9324926656",
        "torch.utils.cpp_extension:_jit_compile 4c25d3b986b6"
    ],
    "graphs-on-one-thread": [
        "torch._inductor.cudagraph_trees:CUDAGraphTreeManager.get_curr_generation d7d491db6ead",
        "torch._inductor.cudagraph_trees:CUDAGraphTreeManager.set_to_running_backward ced8d38b2ab0",
        "torch._inductor.cudagraph_trees:CUDAGraphTreeManager.user_invoked_mark_step 46a7ff4e5b78",
        "torch._inductor.cudagraph_trees:cudagraphify_impl 8a21796020af",
        "torch._inductor.cudagraph_trees:get_container c9d221fb3965",
        "torch._inductor.cudagraph_trees:get_manager 89f2a9107303",
        "torch._inductor.cudagraph_trees:get_obj a6f7134c6d76",
        "torch._inductor.cudagraph_trees:mark_step_begin e2b81a5ac0e7",
        "torch._inductor.cudagraph_trees:reset_cudagraph_trees 8fa46e654985"
    ],
    "cuda-graphs-warning": [
        "torch._inductor.cudagraph_trees:cudagraphify_impl 8a21796020af"
    ],
    "triton-autotune": [
        "triton.runtime.autotuner:Autotuner.run 9e3fe5172c6b"
    ],
    "transformers-flex-cache": [
        "transformers.integrations.flex_attention:WrappedFlexAttention.__init__ 49a9b84a25db",
        "transformers.integrations.flex_attention:WrappedFlexAttention.__new__ a20d99391d09"
    ],
    "transformers-loading": [
        "transformers.initialization:guard_torch_init_functions a7ff901ca92d",
        "transformers.initialization:meta_device_safe_creation_ops 335b15b41315",
        "transformers.initialization:no_init_weights 69bbc5af7133",
        "transformers.initialization:no_tie_weights 9daca2ae18f1",
        "transformers.integrations.hub_kernels:allow_all_hub_kernels 5e40fdf4c6e9",
        "transformers.integrations.hub_kernels:lazy_load_kernel 79efa3cf76d1",
        "transformers.integrations.hub_kernels:register_kernel_replacements_and_fusions e998f0162275",
        "transformers.modeling_utils:PreTrainedModel.from_pretrained 9ef98f0f06af",
        "transformers.modeling_utils:PreTrainedModel.tie_weights 8a169a197c86",
        "transformers.modeling_utils:_get_dtype dda4dc07b2d5",
        "transformers.modeling_utils:local_torch_dtype a647d826eff2"
    ],
    "diffusers-loading": [
        "diffusers.models.modeling_utils:ModelMixin._set_default_torch_dtype 974e20240d16",
        "diffusers.models.modeling_utils:ModelMixin.from_pretrained 19ee680210b3",
        "diffusers.models.modeling_utils:no_init_weights 2c793354ca1c"
    ],
    "accelerate-loading": [
        "accelerate.big_modeling:init_on_device 74311a119656"
    ],
    "peft-loading": [
        "peft.utils.integrations:_init_on_device 073627a2ef32",
        "peft.utils.integrations:_skip_init_on_device c06199220be3"
    ],
    "transformers-classes": [
        "transformers.monkey_patching:_find_replacement_class a3a3c1060a7a",
        "transformers.monkey_patching:apply_patches 377748baaa3f",
        "transformers.monkey_patching:get_patch_mapping 0be08dae58d1"
    ],
    "library-import-order": [],
    "transformers-imports": [
        "transformers.utils.import_utils:_LazyModule.__init__ 16437f7b2f51"
    ],
    "diffusers-imports": [
        "diffusers.utils.import_utils:_LazyModule.__init__ ef1a834a62c5"
    ],
    "peft-adapters": [
        "peft.mixed_model:PeftMixedModel.disable_adapter 6d4fe51fa7f9",
        "peft.peft_model:PeftModel.disable_adapter bfeb7df2daef",
        "peft.tuners.glora.model:GloraModel._enable_peft_forward_hooks 1bcf5aaa6041",
        "peft.tuners.lora.model:LoraModel._enable_peft_forward_hooks 7313ee618003",
        "peft.tuners.road.model:RoadModel._enable_peft_forward_hooks 72e37fc58cea",
        "peft.tuners.tuners_utils:BaseTunerLayer.enable_adapters 1e848b99e814",
        "peft.utils.other:AuxiliaryTrainingWrapper.enable_adapters 83dcbb0539c5",
        "peft.utils.other:ModulesToSaveWrapper.enable_adapters 36229f83aa06"
    ],
    "fast-tokenizers": [
        "transformers.tokenization_utils_base:PreTrainedTokenizerBase._encode_plus ddc41e5c59a8"
    ],
    "diffusers-pipelines": [
        "diffusers.pipelines.pipeline_utils:DiffusionPipeline.__setattr__ 06112c95177b"
    ],
    "watch-overlaps": [],
    "watch-traces": [
        "torch.compiler:is_compiling 927e494efe71",
        "torch.export:export 08079e62236c",
        "torch.fx._symbolic_trace:Tracer.trace cdd967a59bad"
    ],
    "watch-globals": [
        "torch._functorch.eager_transforms:_jvp_with_argnums f76d41c14166",
        "torch.cuda.random:set_rng_state f8425fdfb75f",
        "torch.nn.attention:sdpa_kernel 0829ab73c709",
        "torch.nn.utils.stateless:_functional_call 4ef667359701",
        "torch.random:get_rng_state 77a54fab6c49",
        "torch.random:manual_seed b28106f97573",
        "torch.random:set_rng_state e0a17c8f4510",
        "torch:set_default_dtype ae4d8455dc0e"
    ],
    "watch-blocks": [
        "torch.amp.autocast_mode:autocast.__enter__ d20effeb7665",
        "torch.amp.autocast_mode:autocast.__exit__ 28922c70b0e8",
        "torch.sparse:check_sparse_tensor_invariants.__enter__ 17d65782a2d4",
        "torch.sparse:check_sparse_tensor_invariants.__exit__ 0f9b78223e31"
    ],
    "watch-compiles": [
        "torch._dynamo.cache_size:exceeds_recompile_limit 790d5624b259",
        "torch._dynamo.convert_frame:CatchErrorsWrapper.__call__ 6ca9fbe2432b",
        "torch._dynamo.convert_frame:ConvertFrameAssert.__call__ 3e8a77284208",
        "torch._dynamo.eval_frame:_TorchDynamoContext.__call__ 04e82bc3122c",
        "torch._guards:compile_context 86b0c1644f82"
    ],
    "watch-adapters": [],
    "watch-tokenizers": [],
    "watch-pipelines": [],
    "torchrec-tracing-flag": [
        "torchrec.fx.tracer:Tracer.trace 00710ebeb87f",
        "torchrec.fx.tracer:is_fx_tracing a8b95730df9e"
    ]
}
