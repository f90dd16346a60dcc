# What is run, and what each claim predicts. `publish.py` runs these and writes README.md from their reports.
# `expects` gives, for an arm or an interaction, the verdicts that agree with the claim.
scale: [size=tiny, model.d_model=64, train.compile=true]
# A study with a `budget` also takes these. The others have five fixed seeds, and were tuned by grid point.
# The seven axes share seven hours. What one of them leaves goes to those that are undecided, the nearest to a verdict
# first. With `seeds: auto` a larger budget keeps the error rate.
protocol: [recipe=quiet, train.precision=fp32, optimizer.lr=8e-3, seeds=auto]
corpora:
  English: [data=text, data.path=outputs/gcide.txt, data.encoding=cp1252]
headlines: [norm_placement_depth, warmup, activation, position_extrapolation, noise_floor]  # repeated in the project's README
studies:
  noise_floor:
    claim: The baseline against itself on other seeds finds no winner.
    published: Seeds differ by about 0.02 nats (Kaplan et al. 2020).
    expects: {copy 1: &no_winner [equivalent, inconclusive], copy 2: *no_winner, copy 3: *no_winner}
  activation:
    sweep: activation_optimizers
    budget: 150m
    overrides: [worth=true]
    claim: Gated units beat plain ones at equal parameters under either optimizer, and which gate hardly matters.
    published: ReLU is 0.053 nats behind SwiGLU and GELU 0.039; GeGLU is 0.002 ahead (Shazeer 2020, second hand).
    expects: {relu: [worse], gelu: [worse], geglu: [equivalent], reglu: [equivalent]}
  activation_english:
    sweep: activation
    corpus: English
    claim: Gated units beat plain ones at equal parameters, and which gate hardly matters.
    published: ReLU is 0.053 nats behind SwiGLU and GELU 0.039; GeGLU is 0.002 ahead (Shazeer 2020, second hand).
    expects: {relu: [worse], gelu: [worse], geglu: [equivalent], reglu: [equivalent]}
  block:
    budget: 20m
    overrides: [worth=true]
    claim: A parallel block costs a little quality.
    published: A small loss at 8B parameters, and none at 62B (Chowdhery et al. 2022).
    expects: {parallel: [worse]}
  olmo2_interaction:
    claim: Output norm and QK-norm help together more than apart.
    published: Each did poorly alone, and they worked together (Team OLMo 2024).
    expects: {norm_placement=output and stability=qk_norm: [better]}
  warmup:
    claim: Post-norm needs warmup, and pre-norm much less.
    published: Post-norm reaches 8.45 BLEU with no warmup, and about 34 with it (Xiong et al. 2020).
    expects: {norm_placement=post and schedule.warmup=0: [worse, unstable]}
  norm:
    budget: 55m
    overrides: [worth=true, baseline=RMSNorm with no biases]
    claim: RMSNorm and dropping the biases cost nothing.
    published: RMSNorm is 0.015 nats ahead of LayerNorm (Narang et al. 2021, second hand).
    expects: {LayerNorm with biases: [equivalent, worse], LayerNorm with no biases: [equivalent, worse]}
  attention:
    budget: 55m
    overrides: [worth=true]
    claim: GQA is nearly free, and MQA costs a little. MLA is plotted with them against cache bytes.
    published: MQA is 0.010 nats behind MHA at equal parameters (Shazeer 2019, second hand).
    expects: {gqa: [equivalent, better], mqa: [worse], mla: [equivalent, better]}
  position:
    budget: 40m
    overrides: [worth=true]
    claim: RoPE is at least as good as the other schemes.
    published: >-
      Learned positions are 0.063 nats behind T5's bias (Narang et al. 2021, second hand). ALiBi ties with sinusoidal
      positions at 1.3B (Press et al. 2021).
    expects:
      sinusoidal: [worse, equivalent]
      learned: [worse, equivalent]
      t5: [worse, equivalent]
      alibi: [worse, equivalent]
      none: [worse, equivalent]
  position_extrapolation:
    sweep: position
    budget: 5m
    overrides: [metric=long_context_loss]
    claim: Past the training length, ALiBi and T5's bias hold better than RoPE, and sinusoidal positions worse.
    published: Perplexity stays at 18.3 with ALiBi, and rises to 360 with sinusoidal positions (Press et al. 2021).
    expects: {alibi: [better], t5: [better], sinusoidal: [worse]}
  regularization:
    claim: In one pass, dropout does not help, and weight decay does.
    published: Weight decay ends about 0.02 nats ahead (D'Angelo et al. 2023, second hand).
    expects: {dropout: [worse, equivalent], weight decay: [better]}
  decay_schedule:
    claim: Weight decay helps through the rate schedule.
    published: At a constant rate, more decay stays worse (D'Angelo et al. 2023, second hand).
    expects: {optimizer.weight_decay=0.1 and schedule=constant: [worse]}
  vocabulary:
    claim: >-
      Up to a point, a larger vocabulary lowers the bits per byte. Here the tokens are equal, so it also reads more text
      and takes more FLOPs.
    published: 43K tokens for 32K take ARC-Challenge from 29.1 to 32.0 at equal FLOPs (Tao et al. 2024).
    expects: {bpe 1024: [better], bpe 4096: [better]}
  norm_placement:
    sweep: placement
    budget: 45m
    overrides: [worth=true]
    claim: Pre-norm beats post-norm. Double and output norm are as good.
    published: >-
      At init, post-norm's last-layer gradient stays level with depth, while pre-norm's falls as its root
      (Xiong et al. 2020).
    expects: {post: [worse, unstable], double: [equivalent, better], output: [equivalent, better]}
  norm_placement_depth: &norm_placement
    sweep: norm_placement
    claim: >-
      Pre-norm beats post-norm, more so with depth. Double and output norm are as good, and steadier. The verdicts are
      on the loss; the report has spikes and sensitivity to the rate.
    published: >-
      At init, post-norm's last-layer gradient stays level with depth, while pre-norm's falls as its root
      (Xiong et al. 2020).
    expects: {post: [worse, unstable], double: [equivalent, better], output: [equivalent, better]}
  shape:
    claim: >-
      The FFN ratio, the head dimension and the aspect ratio each have a wide flat basin. Here flat is within 0.05 nats,
      and the usual head dimension is 16.
    published: A 40-fold range of aspect ratios costs about 3%, and an FFN ratio of 8 costs 1.8% (Kaplan et al. 2020).
    overrides: [margin=0.05]  # the 3% that the claim calls flat
    expects:
      FFN ratio 2: [equivalent]
      FFN ratio 8: [equivalent]
      half the head dimension: [equivalent]
      twice the head dimension: [equivalent]
      shallow and wide: [equivalent]
      deep and narrow: [equivalent]
  stability:
    claim: >-
      QK-norm and soft-capping widen the usable range of rates. The verdict is on sensitivity: the mean loss above the best,
      over rates from 0.0003 to 0.3. No run diverged.
    published: With either, the first rate to diverge goes from 8e-3 to 6e-2 (Rybakov et al. 2024, second hand).
    expects: {qk_norm: [better], attn_softcap: [better]}
  stability_quality:
    sweep: stability
    budget: 50m
    overrides: [stress=false, optimizer.decay=coupled, worth=true]  # coupled, as in the other axes' baseline
    claim: Soft-capping alone costs quality, and QK-norm does not.
    published: >-
      Perplexity is 11.19 with neither, 11.24 with the cap and 10.84 with QK-norm, each within 0.1
      (Rybakov et al. 2024, second hand).
    expects: {attn_softcap: [worse], qk_norm: [equivalent, better]}
  stability_log_z:
    sweep: stability
    overrides: [stress=false, metric=log_z]
    claim: >-
      Z-loss holds log Z near 0. The verdict tests only whether it is nearer; in runs this short it stays far from 0,
      as the report's means show.
    published: It stops a drift that comes late in training, with no weight decay (Wortsman et al. 2023).
    expects: {z_loss: [better]}
  long_context:
    overrides: [data=copy]  # at this scale even full attention does not learn the file's associative recall
    claim: >-
      Windowed layers with a global one, with or without positions, keep recall at a lower cost, and so does DeltaNet.
      Here recall is copying from exactly half a context back, which favours a global layer with positions.
    published: >-
      Three windowed layers and a global one with no positions are the recipe of Command A, chosen for retrieval
      (Yang et al. 2025, second hand).
    expects:
      sliding: [worse]
      local_global: [equivalent, better]
      local_global_nope: [equivalent, better]
      hybrid_deltanet: [equivalent, better]
  modern_recipe:
    claim: Each change from the 2017 transformer to today's earns its place.
    published: SwiGLU gains 0.055 nats and RMSNorm 0.015 (Narang et al. 2021, second hand).
    expects:
      post-norm: [worse, unstable]
      LayerNorm and biases: [worse, equivalent]
      ReLU: [worse]
      sinusoidal: [worse]
      all of 2017: [worse, unstable]
  norm_placement_english: {<<: *norm_placement, sweep: norm_placement, corpus: English}
  # Timed on seeds of their own, so that the arms take turns on the machine.
  norm_speed:
    sweep: norm
    overrides: [metric=tokens_per_s, tune=none, seed=100, train.steps=100]
    claim: RMSNorm and dropping the biases run faster.
    published: RMSNorm takes 3.68 steps a second, and LayerNorm 3.50 (Narang et al. 2021, second hand).
    expects: {RMSNorm with no biases: [better]}
  block_speed:
    sweep: block
    overrides: [metric=tokens_per_s, tune=none, seed=200, train.steps=100]
    claim: A parallel block runs faster.
    published: About 15% faster at large scale (Chowdhery et al. 2022).
    expects: {parallel: [better]}
