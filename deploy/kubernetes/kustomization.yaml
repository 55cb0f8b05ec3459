# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - hosts.yaml
  - pool.yaml
  - picker.yaml
images:
  # Where you pushed the image of deploy/Containerfile.
  - name: dogear
    newName: dogear
    newTag: 0.1.0
# Their names follow their content, so a change replaces the pods.
configMapGenerator:
  - name: dogear
    files: [dogear.conf]
  - name: dogear-picker
    files: [picker-config.yaml]
