format: 1
command: MALLOC_MMAP_THRESHOLD_=1000000 python train.py
settings:
  no_recompute: {flag: --no-recompute, style: switch, current: false, values: [true]}
  chunked_loss: {flag: --chunked-loss, style: switch, current: false, values: [true]}
  fused: {flag: --fused, style: switch, current: false, values: [true]}
  foreach: {flag: --foreach, style: switch, current: false, values: [true]}
