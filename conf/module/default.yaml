# A drafter if model.block_size is set, and else a verifier.
_target_: specdec.training.${if_set:${oc.select:model.block_size,null},DrafterModule,VerifierModule}
