# Written by `make bench-model`.
streamed capture:
  plain: {share: 0.5473, hidden_size: 7168, launches: 173}
  fused: {share: 0.7663, hidden_size: 7168, launches: 63}
resident capture:
  plain: {share: 0.4288, hidden_size: 2048, launches: 55}
  fused: {share: 0.4654, hidden_size: 2048, launches: 36}
autoregressive training:
  plain: {share: 0.6411, hidden_size: 7168, launches: 573}
  fused: {share: 0.8539, hidden_size: 7168, launches: 140}
block training:
  plain: {share: 0.5517, hidden_size: 7168, launches: 2259}
  fused: {share: 0.828, hidden_size: 7168, launches: 232}
