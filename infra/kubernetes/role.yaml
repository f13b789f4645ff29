# What the person or service that types `run` needs in a gang's namespace. The pods need nothing.
#   kubectl apply --namespace NAMESPACE --filename role.yaml
#   kubectl create rolebinding NAME --namespace NAMESPACE --role metaflow-multinode --user USER
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: metaflow-multinode
rules:
  # `patch` sets the Job's deadline. `list` finds the Jobs of earlier attempts.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, patch, delete]
  # `delete` frees the index of a pod whose node is lost.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, delete]
  # A quota that keeps pods out shows only in events.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # Closes a gang's ports to other pods. `patch` makes its pods owners too, so that it outlasts them.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create, patch]
  # Optional: says why Kueue does not admit a gang.
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads, localqueues]
    verbs: [get, list]
