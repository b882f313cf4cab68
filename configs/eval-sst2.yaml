# Evaluate a published classifier on the SST-2 dev set of GLUE, with no training:
#   pdtrain eval configs/eval-sst2.yaml --eval_file dev.tsv
task: classification
model_name_or_path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
eval_file: data/sst2/dev.tsv
output_dir: runs/eval-sst2
