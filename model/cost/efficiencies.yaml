# Written by `make bench-model`.
streamed capture:
  plain: {share: 0.5492, hidden_size: 7168, launches: 167}
  fused: {share: 0.7669, hidden_size: 7168, launches: 62}
resident capture:
  plain: {share: 0.4287, hidden_size: 2048, launches: 55}
  fused: {share: 0.4653, hidden_size: 2048, launches: 36}
autoregressive training:
  plain: {share: 0.6411, hidden_size: 7168, launches: 573}
  fused: {share: 0.8539, hidden_size: 7168, launches: 140}
block training:
  plain: {share: 0.5517, hidden_size: 7168, launches: 2259}
  fused: {share: 0.828, hidden_size: 7168, launches: 232}
