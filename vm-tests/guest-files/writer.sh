#!/bin/bash
# Creates numbered ConfigMaps for ever, and notes each one that the API acknowledged.
# Usage: writer.sh SECONDS, after which it gives a write up.
for ((number = 1; ; number++)); do
    curl --silent --fail --max-time "$1" --output /dev/null --cacert ca.crt --cert client.crt --key client.key \
        --json "{\"metadata\":{\"name\":\"write-$number\"}}" https://127.0.0.1:6444/api/v1/namespaces/default/configmaps &&
        echo "$number $EPOCHREALTIME" >>acknowledged
    sleep 0.2
done
