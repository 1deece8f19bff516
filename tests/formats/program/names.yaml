# What the manual of 0d75add names, less what the changelog lists as removed. Later releases may add to it.
# A default given as ... has changed, with an upgrade step.

python:
  robustbench_lm:
    run: "(config, *, out=None, store=None, overrides=(), device='auto', workers=None, scheduler=None, save_every=30.0, progress=False)"
    evaluate: "(model, x, y=None, *, norm='linf', eps, suite='standard', seed=0, bounds=..., batch_size=None, certify=False, exact_seconds=None, fixed=(), integer=(), categorical=(), surrogate=None)"
    measure_margins: "(model, x, y=None, *, norm='l2', suite='standard', seed=0, bounds=..., batch_size=None, certify=False, fixed=(), integer=(), categorical=(), surrogate=None)"
    check: "(baseline, run, *, tolerance=0.02, tolerances=None, floors=None, strict=False, per_class=False, certified=False)"
    register:
    read_run: "(folder)"
    write_report: "(run, folder, *, methods=(), names=None, deviation=False)"
    load_checkpoint: "(path)"
    Run:
    Evaluation:
    Margins:
    AuditWarning: "(sign, message, norm=None, eps=None)"
    CheckResult:
    BenchError:
    InputError:
    EvaluationError:
  robustbench_lm.losses:
    cross_entropy: "()"
    hinge: "()"
    l2_svm: "()"
    l_softmax: "(*, m=2.0, lambda_start=100.0, lambda_min=5.0, anneal=0.5)"
    large_margin: "(*, norm='l2', gamma=1.0, alpha=2.0, layers=('all',), top_k=1, aggregate='max', scores='probabilities', denominator='constant', scale_by_size=False, ce_weight=1.0, epsilon=1e-06, batch_norm='per-example')"
    box_margin: "(*, norm='linf', eps=0.1, k=1.2, noise=0.0, other_norms=None, warmup=0.2, bounds=(0.0, 1.0))"
    cross_lipschitz: "(*, weight=0.06, projections=None, batch_norm='per-example')"
    adversarial: "(*, norm='linf', eps=0.1, steps=7, warmup=0.2, bounds=(0.0, 1.0))"
    n_fgsm: "(*, norm='linf', eps=0.1, noise=2.0, other_norms=None, warmup=0.2, bounds=(0.0, 1.0))"
    trades: "(*, beta=6.0, norm='linf', eps=0.1, steps=7, warmup=0.2, bounds=(0.0, 1.0))"
    mma: "(*, norm='linf', d_max=0.3, steps=7, clean_weight=0.3333333333333333, bounds=(0.0, 1.0))"
    gce: "(*, q=0.7)"
    sce: "(*, alpha=0.01, beta=1.0)"
    nce_rce: "(*, alpha=1.0, beta=1.0)"
    elr: "(*, weight=7.0, beta=0.9)"
    co_teaching: "(*, noise_rate=..., warmup=0.1)"
    mixup: "(*, alpha=1.0)"
    label_smoothing: "(*, smoothing=0.1)"
    cosface: "(*, scale=16.0, margin=0.35)"
    arcface: "(*, scale=16.0, margin=0.5)"
    psi: "(cosine, m)"
    l_softmax_logits: "(features, weight, y, *, m, lam=0.0)"
    boundary_distances: "(scores, layers, y, *, norm='l2', top_k=1, exact=False, epsilon=1e-06, batch_norm='per-example')"
    Loss:
  robustbench_lm.models:
    forward_with_features: "(model, x)"
    forward_with_layers: "(model, x, names, *, examples_first=False)"
    head_of: "(model)"
    layer_names: "(model)"
  robustbench_lm.gate:
    write_baseline: "(run, destination, *, force=False)"
    Finding:
    Metric: "(metric, norm=None, eps=None)"
  robustbench_lm.attacks:
    Attack:
  robustbench_lm.threat:
    Threat: "(norm, eps=math.inf, bounds=(0.0, 1.0), constraints=None)"

flags:
  run: [--out, --store, --set, --device, --workers, --scheduler, --shard, --save-every, --dry-run]
  eval: [--data, --data-root, --classes, --label, --ignore, --fixed, --integer, --categorical, --train-data, --image-size, --channels, --norm, --eps, --weights, --weights-key, --surrogate, --surrogate-weights, --suite, --examples, --like, --time-limit, --dry-run, --margins, --certify, --exact, --mean, --std, --bounds, --batch-size, --seed, --plugin, --out, --store, --device]
  report: [--out, --methods, --rename, --deviation]
  check: [--tolerance, --floor, --strict, --per-class, --certified, --junit, --markdown]
  baseline: [--force]
  export: [--out, --plugin]
  list: [--plugin]
  store size: [--store]
  store prune: [--store, --keep, --set, --unused-for, --dry-run, --yes]

components:
  losses:
    cross-entropy: []
    hinge: []
    l2-svm: []
    adversarial: [norm, eps, steps, warmup, bounds]
    n-fgsm: [norm, eps, noise, other_norms, warmup, bounds]
    trades: [beta, norm, eps, steps, warmup, bounds]
    mma: [norm, d_max, steps, clean_weight, bounds]
    box-margin: [norm, eps, k, noise, other_norms, warmup, bounds]
    co-teaching: [noise_rate, warmup]
    cosface: [scale, margin]
    arcface: [scale, margin]
    cross-lipschitz: [weight, projections, batch_norm]
    elr: [weight, beta]
    l-softmax: [m, lambda_start, lambda_min, anneal]
    large-margin: [norm, gamma, alpha, layers, top_k, aggregate, scores, denominator, scale_by_size, ce_weight, epsilon, batch_norm]
    gce: [q]
    sce: [alpha, beta]
    nce-rce: [alpha, beta]
    label-smoothing: [smoothing]
    mixup: [alpha]
  attacks:
    race: [target_classes, rounds, reach, round_budget]
    jittered-race: [trial_classes, trial_steps]
    annealed-race: [target_classes, rounds, reach, round_budget, patience, restart_budget]
    fgsm: []
    pgd: [steps, step_size, random_start]
    cw: [steps, searches, step_size, initial_c, confidence]
    ddn: [steps]
    deepfool: [steps]
    row-search: [rounds, proposals]
    closest-row: [rounds, proposals]
    patch-search: [queries]
    averaged-pgd: [samples, radius, steps]
    substitute: [rounds, queries, steps]
    boundary-walk: [target_classes, rounds, steps, smoothing, jitter]
  models:
    cnn-fast: [width, activation]
    large-margin-mnist: [batch_norm, activation]
    l-softmax-mnist: [activation]
    l-softmax-cifar: [activation]
    resnet18: [activation]
    wide-resnet: [depth, widen, activation]
    linear: []
    mlp: [width, depth, activation]
    cnn-small: [width, features, activation]
  datasets:
    digits: []
    mnist-5k: []
    mnist: [root]
    fashion-mnist: [root]
    cifar10: [root]
    cifar100: [root]
    files: [path, test, label, ignore, image_size, channels, fixed, integer, categorical]
  regimes:
    symmetric: [rate]
    asymmetric: [rate, class_map]
    file: [labels]
    instance: [rate]
    transition: [matrix]
    imbalance: [ratio]
  metrics:
    balanced_accuracy: []
    wrong_label_auc: []
  suites: {autoattack: [], fast: [], standard: [], textbook: [], thorough: []}
  presets: {ablations: [], cifar10-claims: [], cifar10-fast: [], defaults: [], fashion-mnist-robustness: [], gate: [], label-noise: [], mnist-68: [], mnist-robustness: [], paper-l-softmax-cifar: [], paper-l-softmax-mnist: [], paper-large-margin-cifar10: [], paper-large-margin-mnist: [], quick: [], smoke: []}

# Later columns go after these.
columns:
  results.csv: dataset,model,method,label_noise,train_size,seed,metric,attack,norm,eps,value,n,status,noise_type,layer
  summary.csv: dataset,model,method,label_noise,train_size,metric,attack,norm,eps,mean,low,high,seeds,failed,warnings,noise_type,layer
  comparisons.csv: dataset,model,method,label_noise,train_size,metric,attack,norm,eps,baseline,difference,low,high,p,verdict,seeds,note,noise_type,layer
  pairwise.csv: dataset,model,method,label_noise,train_size,metric,attack,norm,eps,baseline,difference,low,high,p,verdict,seeds,note,noise_type,layer
  examples.csv.gz: dataset,model,method,label_noise,train_size,seed,norm,index,label,prediction,margin_lower,margin_estimate,margin_upper,noise_type
  training_examples.csv.gz: dataset,model,noise_type,label_noise,train_size,method,seed,index,label,given_label,mean_margin,source
  history.csv: dataset,model,method,label_noise,train_size,seed,step,loss,train_accuracy,validation_score,noise_type
  tuning.csv: dataset,model,method,label_noise,train_size,settings,score,trainings,chosen,noise_type
