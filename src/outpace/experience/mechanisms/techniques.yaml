# `Mechanism` in catalogue.py explains the keys. Every `time` and `memory` is a model-written estimate.
# These are in `outpace.techniques`, and the names are those of its examples.

heads_at_once:
  summary: Context-parallel attention takes this many heads at a time, and recomputes each group for its gradients.
  kind: count
  time: 0.97
  memory: 1.1
  ranks: 2
  needs: outpace.techniques.context_parallel
  offers: [{replaces: [4, 8, 16, 32, 64], values: [2]}]
gradient_compression:
  summary: DDP reduces gradients in 8 bits, or momentum in 1 bit.
  amounts: {8bit: 1, 1bit: 2}
  time: 0.6
  phase: communication
  level: quality
  ranks: 2
  offers: [{replaces: [none], values: [8bit, 1bit]}]
data_order:
  summary: Samples come by rising difficulty, with sweeps around each change of section.
  level: quality
  offers: [{replaces: [random], values: [stair, saw]}]
data_volume:
  summary: Rounds of little data alternate with rounds of nearly all.
  level: quality
  offers: [{replaces: [fixed, all], values: [oscillating]}]
rollout_stopping:
  summary: A PPO rollout stops once its regret outweighs its value.
  time: 0.85
  level: quality
  offers: [{replaces: [none], values: [regret]}]
nested_suite:
  summary: A suite's smaller models are exits of its largest, and are trained with it.
  time: 0.7
  level: quality
  try: true
diffusion_loops:
  summary: The most times that a masked diffusion model runs its middle layers.
  kind: count
  time: 1.3
  level: quality
  offers: [{replaces: [1], values: [4]}]
