apiVersion: v1
kind: Service
metadata:
  name: mccr-serve
spec:
  selector:
    app.kubernetes.io/name: mccr-serve
  ports:
    - {name: http, port: 80, targetPort: http}
