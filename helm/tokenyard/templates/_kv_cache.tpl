{{/* Reads a size as cluster.config.kv_cache does, or a Kubernetes quantity. Unset, it is 0. */}}
{{- define "tokenyard.bytes" -}}
{{- $text := kindIs "string" . | ternary . (toJson (default 0 .)) | trim | lower -}}
{{- $number := regexFind `^[0-9]*\.?[0-9]+(e\+?[0-9]+)?` $text -}}
{{- $unit := trimPrefix $number $text | trim | trimSuffix "b" -}}
{{- $units := dict "" 1 "k" 1e3 "m" 1e6 "g" 1e9 "t" 1e12 "ki" 0x1p10 "mi" 0x1p20 "gi" 0x1p30 "ti" 0x1p40 -}}
{{- if not (and $number (hasKey $units $unit)) -}}
  {{- fail (printf "%q is not a size: write it as in 512Mi or 4Gi." .) -}}
{{- end -}}
{{- mulf $number (get $units $unit) | int64 -}}
{{- end -}}

{{/* Bytes as a Kubernetes quantity, rounded up. */}}
{{- define "tokenyard.quantity" -}}
{{- $mebibytes := div (add . 1048575) 1048576 -}}
{{- if mod $mebibytes 1024 }}{{ $mebibytes }}Mi{{ else }}{{ div $mebibytes 1024 }}Gi{{ end -}}
{{- end -}}

{{/* Takes the root and a folder, and gives the volume of a replica's pod that holds it, or {}. */}}
{{- define "tokenyard.volumeAt" -}}
{{- $values := (first .).Values -}}
{{- $folder := print (clean (last .)) "/" -}}
{{- $mounts := list -}}
{{- with $values.cache -}}
  {{- $claimed := or .existingClaim .create -}}
  {{- $readOnly := and $claimed (eq .accessMode "ReadOnlyMany") -}}
  {{- $mounts = append $mounts (dict "name" "cache" "mountPath" "/cache" "ephemeral" (not $claimed) "readOnly" $readOnly) -}}
{{- end -}}
{{- if or $values.kvCache.existingClaim $values.kvCache.create -}}
  {{- $mounts = append $mounts (dict "name" "kv-cache" "mountPath" "/kv-cache" "kvCache" true) -}}
{{- end -}}
{{- range $mount := $values.extraVolumeMounts -}}
  {{- range $values.extraVolumes -}}
    {{- if eq .name $mount.name -}}
      {{- $inMemory := eq (.emptyDir | default dict).medium "Memory" -}}
      {{- $readOnly := or $mount.readOnly (.persistentVolumeClaim).readOnly (.nfs).readOnly -}}
      {{- $kind := dict "inMemory" $inMemory "ephemeral" (and (hasKey . "emptyDir") (not $inMemory)) "readOnly" $readOnly -}}
      {{- $mounts = append $mounts (merge $kind (pick $mount "name" "mountPath")) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- $deepest := dict -}}
{{- range $mounts -}}
  {{- $holds := hasPrefix (print (clean .mountPath) "/") $folder -}}
  {{- if and $holds (gt (len .mountPath) (len ($deepest.mountPath | default ""))) }}{{ $deepest = . }}{{ end -}}
{{- end -}}
{{- toJson $deepest -}}
{{- end -}}

{{/*
Takes the root, a model and one of its pools, and gives the bytes that the pool's kv_cache needs of
a pod's `memory` and `ephemeral` storage, and of the chart's `volume`. What is 0 is left out.
*/}}
{{- define "tokenyard.tiers" -}}
{{- $root := first . -}}
{{- $pool := last . -}}
{{- $tiers := $pool.kv_cache | default dict -}}
{{- $owner := printf "A pool of %s" (index . 1).name -}}
{{- $needs := dict "memory" (include "tokenyard.bytes" $tiers.memory | int64) -}}
{{- $disk := kindIs "invalid" $tiers.disk | ternary (empty $tiers.path | ternary 0 "16Gi") $tiers.disk -}}
{{- $disk = include "tokenyard.bytes" $disk | int64 -}}
{{- range $tier, $size := dict "memory" $needs.memory "disk" $disk -}}
  {{- if and $size (lt $size 1048576) -}}
    {{- fail (printf "%s has a kv_cache.%s of %d bytes: give a unit, as in 4Gi." $owner $tier $size) -}}
  {{- end -}}
{{- end -}}
{{- if $disk -}}
  {{- $env := dict "XDG_CACHE_HOME" "/cache" -}}
  {{- range $root.Values.extraEnv }}{{ $_ := set $env .name .value }}{{ end -}}
  {{- $folder := coalesce $tiers.path $env.TOKENYARD_CACHE (print $env.XDG_CACHE_HOME "/tokenyard") -}}
  {{- $volume := include "tokenyard.volumeAt" (list $root $folder) | fromJson -}}
  {{- if and $tiers.path (not $volume) -}}
    {{- fail (printf "%s has the kv_cache.path %s, which is on no volume: set kvCache.create or kvCache.existingClaim and use a path under /kv-cache, or mount it with extraVolumes and extraVolumeMounts." $owner $folder) -}}
  {{- else if $volume.readOnly -}}
    {{- fail (printf "%s would write its kv_cache to %s, but the volume %s is read-only: set kv_cache.path to a folder on another." $owner $folder $volume.name) -}}
  {{- else if $volume.kvCache -}}
    {{- $_ := set $needs "volume" $disk -}}
  {{- else if $volume.inMemory -}}
    {{- $_ := set $needs "memory" (add $needs.memory $disk) -}}
  {{- else if or $volume.ephemeral (not $volume) -}}
    {{- $_ := set $needs "ephemeral" $disk -}}
  {{- end -}}
{{- end -}}
{{- if not $needs.memory }}{{ $_ := unset $needs "memory" }}{{ end -}}
{{- toJson $needs -}}
{{- end -}}

{{/* The bytes that all pools may keep on the chart's volume. Those with one path share its size. */}}
{{- define "tokenyard.kvVolumeBytes" -}}
{{- $folders := dict -}}
{{- range $model := .Values.config.models -}}
  {{- range $index, $pool := $model.pools -}}
    {{- with (include "tokenyard.tiers" (list $ $model $pool) | fromJson).volume -}}
      {{- $folder := $pool.kv_cache.path | default (print $model.name " " $index) | clean -}}
      {{- $_ := set $folders $folder (max . (get $folders $folder)) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- $total := 0 -}}
{{- range $folders }}{{ $total = add $total . }}{{ end -}}
{{- $total -}}
{{- end -}}
