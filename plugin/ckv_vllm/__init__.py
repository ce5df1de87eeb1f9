"""SASRec and its saved codes inside vLLM. Only the names in docs/vllm.md are public."""

ARCHITECTURE = "CollectiveKVSASRec"
MODEL_TYPE = "collectivekv_sasrec"
