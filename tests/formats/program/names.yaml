# The public names of release ac9bac7. Later releases may add to them, and never take away.

# Each name with its parameters.
python:
  robustbench_lm:
    run: "(config, *, out=None, store=None, overrides=(), device='auto', workers=None, scheduler=None, save_every=30.0, progress=False)"
    evaluate: "(model, x, y=None, *, norm='linf', eps, suite='standard', seed=0, bounds=(0.0, 1.0), batch_size=None, certify=False, exact_seconds=None)"
    measure_margins: "(model, x, y=None, *, norm='l2', suite='standard', seed=0, bounds=(0.0, 1.0), batch_size=None, certify=False)"
    check: "(baseline, run, *, tolerance=0.02, tolerances=None, floors=None, strict=False)"
    register:
    read_run: "(folder)"
    write_report: "(run, folder)"
    load_checkpoint: "(path)"
    Run: "(manifest, results, examples, history=..., tuning=..., samples=..., folder=None)"
    Evaluation: "(norm, eps, robust, adversarial, correct, by_attack, warnings, forward_passes, backward_passes, certified=None)"
    Margins: "(norm, upper, estimate, lower, adversarial, warnings, forward_passes, backward_passes)"
    AuditWarning: "(sign, message, norm=None, eps=None)"
    CheckResult: "(findings=(), problems=(), notes=(), strict=False)"
    BenchError:
    InputError:
    EvaluationError:
  robustbench_lm.losses:
    cross_entropy: "()"
    hinge: "()"
    l2_svm: "()"
    l_softmax: "(*, m=2.0, lambda_start=100.0, lambda_min=5.0, anneal=0.5)"
    large_margin: "(*, norm='l2', gamma=1.0, alpha=2.0, layers=('all',), top_k=1, aggregate='max', scores='probabilities', denominator='constant', scale_by_size=False, ce_weight=1.0, epsilon=1e-06)"
    cross_lipschitz: "(*, weight=0.06, projections=None)"
    adversarial: "(*, norm='linf', eps=0.1, steps=7, warmup=0.2)"
    trades: "(*, beta=6.0, norm='linf', eps=0.1, steps=7, warmup=0.2)"
    mma: "(*, norm='linf', d_max=0.3, steps=7, clean_weight=0.3333333333333333)"
    psi: "(cosine, m)"
    l_softmax_logits: "(features, weight, y, *, m, lam=0.0)"
    boundary_distances: "(scores, layers, y, *, norm='l2', top_k=1, exact=False, epsilon=1e-06)"
    Loss:
  robustbench_lm.models:
    forward_with_features: "(model, x)"
    forward_with_layers: "(model, x, names)"
    head_of: "(model)"
    layer_names: "(model)"
  robustbench_lm.gate:
    write_baseline: "(run, destination)"
    Finding: "(*, subject, figure, verdict, reason, baseline, value, drop, low, high, p, tolerance, floor, paired_by, pairs, pairs_needed, newly_broken)"
    Figure: "(metric, norm=None, eps=None)"
  robustbench_lm.attacks:
    Attack:
  robustbench_lm.threat:
    Threat: "(norm, eps=math.inf, bounds=(0.0, 1.0))"

flags:
  run: [--out, --store, --set, --device, --workers, --scheduler, --shard, --save-every, --dry-run]
  eval: [--data, --data-root, --classes, --label, --ignore, --train-data, --image-size, --channels, --norm, --eps, --weights, --weights-key, --suite, --examples, --margins, --certify, --exact, --mean, --std, --bounds, --batch-size, --seed, --plugin, --out, --store, --device]
  report: [--out]
  check: [--tolerance, --floor, --strict, --junit, --markdown]
  baseline: []
  export: [--out, --plugin]
  list: [--plugin]
  store size: [--store]
  store prune: [--store, --keep, --set, --unused-for, --dry-run, --yes]

# Each component with its settings.
components:
  losses:
    cross-entropy: []
    hinge: []
    l2-svm: []
    adversarial: [norm, eps, steps, warmup]
    trades: [beta, norm, eps, steps, warmup]
    mma: [norm, d_max, steps, clean_weight]
    cross-lipschitz: [weight, projections]
    l-softmax: [m, lambda_start, lambda_min, anneal]
    large-margin: [norm, gamma, alpha, layers, top_k, aggregate, scores, denominator, scale_by_size, ce_weight, epsilon]
  attacks:
    fgsm: []
    pgd: [steps, step_size, random_start]
    cw: [steps, searches, step_size, initial_c, confidence]
    ddn: [steps]
    deepfool: [steps]
    race: [rivals, heats, reach, heat_budget]
    patch-search: [queries]
    boundary-walk: [rivals, heats, steps, smoothing]
  models:
    large-margin-mnist: [batch_norm]
    l-softmax-mnist: []
    l-softmax-cifar: []
    resnet18: []
    wide-resnet: [depth, widen]
    linear: []
    mlp: [width, depth]
    cnn-small: [width, features]
  datasets:
    digits: []
    mnist-5k: []
    mnist: [root]
    fashion-mnist: [root]
    cifar10: [root]
    cifar100: [root]
    files: [path, test, label, ignore, image_size, channels]
  suites: {autoattack: [], standard: [], textbook: [], thorough: []}
  presets:
    ablations: []
    cifar10-subset: []
    defaults: []
    fashion-mnist: []
    gate: []
    mnist-68: []
    mnist: []
    paper-l-softmax-cifar: []
    paper-l-softmax-mnist: []
    paper-large-margin-cifar10: []
    paper-large-margin-mnist: []
    quick: []
    smoke: []

# Later columns go after these.
columns:
  results.csv: dataset,model,method,label_noise,train_size,seed,metric,attack,norm,eps,value,n,status,noise_type,layer
  summary.csv: dataset,model,method,label_noise,train_size,metric,attack,norm,eps,mean,low,high,seeds,failed,warnings,noise_type,layer
  comparisons.csv: dataset,model,method,label_noise,train_size,metric,attack,norm,eps,baseline,difference,low,high,p,verdict,seeds,note,noise_type,layer
  examples.csv.gz: dataset,model,method,label_noise,train_size,seed,norm,index,label,prediction,margin_lower,margin_estimate,margin_upper,noise_type
  history.csv: dataset,model,method,label_noise,train_size,seed,step,loss,train_accuracy,validation_score,noise_type
  tuning.csv: dataset,model,method,label_noise,train_size,settings,score,trainings,chosen,noise_type
