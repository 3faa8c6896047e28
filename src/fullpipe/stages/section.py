from fullpipe.stages.stage import StageSpec as StageSpec
