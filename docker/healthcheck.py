"""The image's health check: exit with 0 if this container's server is ready."""

import http.client
import os
import ssl
import sys

port = int(os.environ["KERNELSERVE_PORT"])
connection = http.client.HTTPConnection("127.0.0.1", port, timeout=4)
if os.environ.get("KERNELSERVE_TLS_CERT"):
    # The certificate names the service, not loopback, and this request carries no secret.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    connection = http.client.HTTPSConnection("127.0.0.1", port, timeout=4, context=context)

try:
    connection.request("GET", "/readyz")
    status = connection.getresponse().status
except (OSError, http.client.HTTPException) as error:
    sys.exit(f"/readyz on port {port}: {error}")
if status != 200:
    sys.exit(f"/readyz on port {port}: status {status}")
