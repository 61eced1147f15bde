apiVersion: v2
name: tokenyard
description: Language models on CPUs and GPUs behind one endpoint, as a KubeRay RayService.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
