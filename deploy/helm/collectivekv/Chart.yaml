apiVersion: v2
name: collectivekv
description: A gRPC server for sequential recommendation
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
