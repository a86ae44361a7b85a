# The best bits per byte in a fixed time, on text of your own:
#   outpace evolve --held-out PATH/TO/text.txt --predictor model.py:load --run-time 12s
# The least time to a target loss:
#   outpace evolve --metric val_loss --target 2.5
command: python train.py --seed {seed}
settings:
  rate: {flag: --rate, current: 0.05, values: [0.3, 1.0], level: quality}
editable: [train.py, model.py]
