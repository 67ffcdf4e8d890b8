# Each stage lists what can change its outputs: its data, its own code, then the shared code.
# Outputs with `cache: false` are small and go into git, so that diffs work on a fresh clone.
# They must be `metrics` or `plots`: under `outs`, they would disable the stage's run cache.

stages:
  extract:
    desc: Read the images, apply review decisions, assign splits, and pack each split into one array.
    cmd: python -m stages.extract
    deps: [
      "${data.source}", data/decisions,
      stages/extract.py, stages/__init__.py, requirements.txt,
      steadfit/data,
      steadfit/tasks,
      steadfit/formats/arrays.py, steadfit/formats/dataset.py, steadfit/formats/decisions.py,
      steadfit/core/cache.py, steadfit/core/determinism.py, steadfit/core/disjoint_set.py, steadfit/core/io.py,
      steadfit/core/params.py, steadfit/core/plotting.py, steadfit/core/processes.py, steadfit/core/progress.py,
      steadfit/core/schema.py, steadfit/core/stage.py,
      steadfit/runtime/__init__.py, steadfit/runtime/concurrency.py, steadfit/runtime/errors.py,
      steadfit/runtime/images, steadfit/runtime/migrations.py, steadfit/runtime/postprocess.py,
      steadfit/runtime/spreadsheets.py, steadfit/runtime/task_lookup.py,
    ]
    params: [data, portable]
    outs: [data/prepared, plots/samples.png]
    plots:
      - plots/class_counts.csv:
          {cache: false, template: class_bars, x: train, y: class, title: Training images}
    metrics:
      - metrics/extract.json: {cache: false}

  normalize:
    desc: Select the backbone, and the mean and standard deviation of its input.
    cmd: python -m stages.normalize
    deps: [
      data/prepared/train.npy, data/prepared/dataset.json,
      stages/normalize.py, stages/__init__.py, requirements.txt,
      steadfit/models/normalization.py, steadfit/models/registry.py, steadfit/models/selection.py,
      steadfit/formats/arrays.py, steadfit/formats/dataset.py,
      steadfit/core/cuda.py, steadfit/core/determinism.py, steadfit/core/device.py, steadfit/core/io.py,
      steadfit/core/params.py, steadfit/core/processes.py, steadfit/core/schema.py, steadfit/core/stage.py,
      steadfit/runtime/__init__.py, steadfit/runtime/checksum.py, steadfit/runtime/errors.py, steadfit/runtime/images,
      steadfit/runtime/metadata.py, steadfit/runtime/migrations.py, steadfit/runtime/spreadsheets.py,
    ]
    params: [
      normalize, model, effort, pretrained, model_args, widths, activation, input_size,
      tta, augment, finetune, backbone_lr, portable, device, precision,
    ]
    outs: [models/body.json]
    metrics:
      - metrics/normalize.json: {cache: false}

  embed:
    desc: Extract each image's features with a pretrained backbone, and find near duplicates. Uses no labels.
    cmd: python -m stages.embed
    deps: [
      data/prepared/train.npy, data/prepared/val.npy, data/prepared/test.npy, models/body.json, metrics/normalize.json,
      stages/embed.py, stages/__init__.py, requirements.txt,
      steadfit/training/config, steadfit/training/embed.py,
      steadfit/data/__init__.py, steadfit/data/duplicates,
      steadfit/models/backbones, steadfit/models/cam.py, steadfit/models/classifier.py, steadfit/models/custom_code.py,
      steadfit/models/environment.py, steadfit/models/features, steadfit/models/frozen.py, steadfit/models/head.py,
      steadfit/models/inference.py, steadfit/models/int8.py, steadfit/models/onnx, steadfit/models/registry.py,
      steadfit/models/selection.py, steadfit/models/serialization.py, steadfit/models/weights.py,
      steadfit/tasks,
      steadfit/formats/arrays.py, steadfit/formats/dataset.py, steadfit/formats/features.py, steadfit/formats/model.py,
      steadfit/core/cache.py, steadfit/core/cuda.py, steadfit/core/determinism.py, steadfit/core/device.py,
      steadfit/core/disjoint_set.py, steadfit/core/distributed.py, steadfit/core/io.py, steadfit/core/params.py,
      steadfit/core/processes.py, steadfit/core/progress.py, steadfit/core/schema.py, steadfit/core/stage.py,
      steadfit/core/torch_setup.py,
      steadfit/runtime/__init__.py, steadfit/runtime/checksum.py, steadfit/runtime/concurrency.py,
      steadfit/runtime/errors.py, steadfit/runtime/images, steadfit/runtime/metadata.py, steadfit/runtime/migrations.py,
      steadfit/runtime/onnx_session.py, steadfit/runtime/postprocess.py, steadfit/runtime/spreadsheets.py,
      steadfit/runtime/task_lookup.py,
    ]
    params: [device, portable]
    outs: [models/features, models/body.safetensors, models/body.onnx]

  train:
    desc: Fit the model. Does not depend on the test split.
    cmd: python -m stages.train
    deps: [
      data/prepared/train.npy, data/prepared/train.index.npz, data/prepared/dataset.json, data/prepared/val.npy,
      data/prepared/val.index.npz, models/body.json, metrics/normalize.json, models/features/train.npy,
      models/features/train.json, models/features/val.npy, models/features/val.json, models/body.safetensors,
      models/body.onnx,
      stages/train.py, stages/__init__.py, requirements.txt, custom,
      steadfit/training/augment.py, steadfit/training/checkpoint.py, steadfit/training/config,
      steadfit/training/cuda_graph.py, steadfit/training/dataloader.py, steadfit/training/head_training.py,
      steadfit/training/initialization.py, steadfit/training/linear_probe, steadfit/training/losses.py,
      steadfit/training/metadata.py, steadfit/training/micro_batch.py, steadfit/training/muon.py,
      steadfit/training/optim.py, steadfit/training/results.py, steadfit/training/step.py, steadfit/training/train.py,
      steadfit/training/trainer.py,
      steadfit/models/backbones, steadfit/models/cam.py, steadfit/models/classifier.py, steadfit/models/custom_code.py,
      steadfit/models/environment.py, steadfit/models/frozen.py, steadfit/models/head.py, steadfit/models/hirescam.py,
      steadfit/models/inference.py, steadfit/models/int8.py, steadfit/models/onnx, steadfit/models/registry.py,
      steadfit/models/selection.py, steadfit/models/serialization.py, steadfit/models/torch_inference.py,
      steadfit/models/weights.py,
      steadfit/tasks,
      steadfit/formats/arrays.py, steadfit/formats/dataset.py, steadfit/formats/features.py, steadfit/formats/model.py,
      steadfit/core/cuda.py, steadfit/core/determinism.py, steadfit/core/device.py, steadfit/core/disjoint_set.py,
      steadfit/core/distributed.py, steadfit/core/io.py, steadfit/core/params.py, steadfit/core/processes.py,
      steadfit/core/schema.py, steadfit/core/stage.py, steadfit/core/torch_setup.py,
      steadfit/runtime/__init__.py, steadfit/runtime/checksum.py, steadfit/runtime/concurrency.py,
      steadfit/runtime/errors.py, steadfit/runtime/images, steadfit/runtime/metadata.py, steadfit/runtime/migrations.py,
      steadfit/runtime/onnx_session.py, steadfit/runtime/postprocess.py, steadfit/runtime/spreadsheets.py,
      steadfit/runtime/task_lookup.py,
    ]
    params: [
      model, effort, widths, activation, dropout, init, model_args,
      pretrained, finetune, input_size, penalty, backbone_lr,
      lr, batch_size, epochs, max_steps, optimizer, momentum, weight_decay,
      scheduler, warmup, step_size, gamma, loss, loss_args, label_smoothing,
      shuffle, drop_last, sampling, val_every, tta, augment, seed,
      portable, device, precision, threads, nproc, compile, cuda_graph,
    ]
    outs: [models/model.safetensors, models/crossval.npz]
    plots:
      - plots/curves.csv: {cache: false, template: curves, x: epoch, y: lr, title: Learning rate}
    metrics:
      - metrics/train.json: {cache: false}

  evaluate:
    desc: Predict every split, calibrate the model, and score it.
    cmd: python -m stages.evaluate
    deps: [
      data/prepared, models/features, models/body.onnx, models/model.safetensors, models/crossval.npz, plots/curves.csv,
      metrics/train.json,
      stages/evaluate.py, stages/__init__.py, requirements.txt, custom,
      steadfit/evaluation/evaluate.py, steadfit/evaluation/plots, steadfit/evaluation/results.py,
      steadfit/evaluation/tables.py, steadfit/evaluation/warnings.py,
      steadfit/models/backbones, steadfit/models/cam.py, steadfit/models/classifier.py, steadfit/models/custom_code.py,
      steadfit/models/frozen.py, steadfit/models/head.py, steadfit/models/hirescam.py, steadfit/models/inference.py,
      steadfit/models/int8.py, steadfit/models/loading.py, steadfit/models/onnx, steadfit/models/ood.py,
      steadfit/models/registry.py, steadfit/models/serialization.py, steadfit/models/torch_inference.py,
      steadfit/models/weights.py,
      steadfit/tasks,
      steadfit/formats/arrays.py, steadfit/formats/dataset.py, steadfit/formats/features.py, steadfit/formats/model.py,
      steadfit/formats/outcomes.py,
      steadfit/core/cuda.py, steadfit/core/determinism.py, steadfit/core/device.py, steadfit/core/disjoint_set.py,
      steadfit/core/io.py, steadfit/core/params.py, steadfit/core/plotting.py, steadfit/core/processes.py,
      steadfit/core/schema.py, steadfit/core/stage.py, steadfit/core/torch_setup.py,
      steadfit/runtime/__init__.py, steadfit/runtime/checksum.py, steadfit/runtime/concurrency.py,
      steadfit/runtime/errors.py, steadfit/runtime/images, steadfit/runtime/metadata.py, steadfit/runtime/migrations.py,
      steadfit/runtime/onnx_session.py, steadfit/runtime/postprocess.py, steadfit/runtime/spreadsheets.py,
      steadfit/runtime/task_lookup.py,
    ]
    params: [data, miss_cost, model, portable, device, threads]
    outs: [
      models/calibration.json, models/familiarity.safetensors,
      reports/logits.npz, reports/predictions.csv, reports/crossval.csv, reports/heat.json,
      reports/outcomes.json,
    ]
    plots:
      - plots/confusion.csv:
          {cache: false, template: confusion_counts, x: predicted, y: actual, title: Confusion on held-out images}
      - plots/confusion_val.csv:
          {cache: false, template: confusion_counts, x: predicted, y: actual, title: Confusion on val}
      - plots/confusion_train.csv:
          {cache: false, template: confusion_counts, x: predicted, y: actual, title: Confusion on train}
      - plots/per_class.csv:
          {cache: false, template: class_scores, x: images, y: class, title: On the primary split}
      - plots/confusion.png: {cache: false}
      - plots/confusion_val.png: {cache: false}
      - plots/confusion_train.png: {cache: false}
      - plots/curves.png: {cache: false}
      - plots/reliability.png: {cache: false}
    metrics:
      - metrics/evaluate.json: {cache: false}
      - metrics/outcomes.json: {cache: false}

  audit:
    desc: Find duplicates, leaks between splits, and label errors.
    cmd: python -m stages.audit
    deps: [
      data/prepared, models/features, reports/logits.npz,
      stages/audit.py, stages/__init__.py, requirements.txt,
      steadfit/evaluation/audit.py, steadfit/evaluation/results.py,
      steadfit/data/__init__.py, steadfit/data/duplicates,
      steadfit/tasks,
      steadfit/formats/arrays.py, steadfit/formats/dataset.py, steadfit/formats/features.py,
      steadfit/core/determinism.py, steadfit/core/disjoint_set.py, steadfit/core/io.py, steadfit/core/params.py,
      steadfit/core/schema.py, steadfit/core/stage.py,
      steadfit/runtime/__init__.py, steadfit/runtime/errors.py, steadfit/runtime/images, steadfit/runtime/migrations.py,
      steadfit/runtime/postprocess.py, steadfit/runtime/spreadsheets.py, steadfit/runtime/task_lookup.py,
    ]
    params: [portable]
    outs: [reports/audit.csv, reports/conflicts.csv, reports/findings.json]
    metrics:
      - metrics/audit.json: {cache: false}

  report:
    desc: Render the results, the audit and the model card as one HTML page.
    cmd: python -m stages.report
    deps: [
      data/prepared, models/features, models/model.safetensors, reports/findings.json, reports/logits.npz,
      reports/heat.json, models/familiarity.safetensors, metrics/evaluate.json, plots/confusion.png, plots/curves.png,
      plots/reliability.png,
      stages/report.py, stages/__init__.py, requirements.txt,
      steadfit/evaluation/audit.py, steadfit/evaluation/plots, steadfit/evaluation/report,
      steadfit/evaluation/results.py, steadfit/evaluation/tables.py, steadfit/evaluation/warnings.py,
      steadfit/data/__init__.py, steadfit/data/duplicates,
      steadfit/models/cam.py,
      steadfit/tasks,
      steadfit/formats/arrays.py, steadfit/formats/dataset.py, steadfit/formats/features.py, steadfit/formats/model.py,
      steadfit/formats/outcomes.py,
      steadfit/core/determinism.py, steadfit/core/disjoint_set.py, steadfit/core/io.py, steadfit/core/params.py,
      steadfit/core/plotting.py, steadfit/core/schema.py, steadfit/core/stage.py,
      steadfit/runtime/__init__.py, steadfit/runtime/checksum.py, steadfit/runtime/errors.py, steadfit/runtime/images,
      steadfit/runtime/metadata.py, steadfit/runtime/migrations.py, steadfit/runtime/postprocess.py,
      steadfit/runtime/spreadsheets.py, steadfit/runtime/task_lookup.py,
    ]
    params: [portable]
    outs: [reports/report.html]

  export:
    foreach: ${export}
    do:
      desc: Export the model as one ONNX file, and verify it against evaluate's predictions.
      cmd: python -m stages.export
      deps: [
        models/model.safetensors, models/calibration.json, models/familiarity.safetensors, models/body.onnx,
        data/prepared/val.npy,
        stages/export.py, stages/__init__.py, requirements.txt, custom,
        steadfit/models/backbones, steadfit/models/cam.py, steadfit/models/classifier.py,
        steadfit/models/custom_code.py, steadfit/models/export.py, steadfit/models/frozen.py, steadfit/models/head.py,
        steadfit/models/hirescam.py, steadfit/models/inference.py, steadfit/models/int8.py, steadfit/models/loading.py,
        steadfit/models/onnx, steadfit/models/ood.py, steadfit/models/registry.py, steadfit/models/serialization.py,
        steadfit/models/torch_inference.py, steadfit/models/weights.py,
        steadfit/tasks,
        steadfit/formats/arrays.py, steadfit/formats/dataset.py, steadfit/formats/features.py,
        steadfit/formats/model.py,
        steadfit/core/cuda.py, steadfit/core/determinism.py, steadfit/core/device.py, steadfit/core/disjoint_set.py,
        steadfit/core/io.py, steadfit/core/params.py, steadfit/core/processes.py, steadfit/core/schema.py,
        steadfit/core/stage.py, steadfit/core/torch_setup.py,
        steadfit/runtime/__init__.py, steadfit/runtime/checksum.py, steadfit/runtime/concurrency.py,
        steadfit/runtime/errors.py, steadfit/runtime/images, steadfit/runtime/metadata.py,
        steadfit/runtime/migrations.py, steadfit/runtime/onnx_session.py, steadfit/runtime/postprocess.py,
        steadfit/runtime/spreadsheets.py, steadfit/runtime/task_lookup.py,
      ]
      params: [model, portable]
      outs: ["models/model.${item}"]

plots:
  - Loss:
      template: curves
      x: epoch
      y: {plots/curves.csv: [train_loss, val_loss]}
      y_label: loss
  - Score:  # the template selects the columns that the task has
      template: scores
      x: epoch
      y: {plots/curves.csv: step}

artifacts:
  model:
    path: models/model.safetensors
    type: model
    desc: The trained weights, with their architecture, classes, preprocessing and params.
  model-onnx:
    path: models/model.onnx
    type: model
    desc: From uint8 images to calibrated predictions, for onnxruntime.
