# All that `pinfold batch --on kubernetes` needs, in one namespace. Bind it to whoever runs batches.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: pinfold
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, delete]
  # To follow a pod, and to say why one was not made.
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [list]
  # The source and the result travel through exec. A WebSocket asks with `get`, and newer servers want `create` too.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
