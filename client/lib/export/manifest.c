#include "client/lib/export/manifest.h"

#include <string.h>

static void require_known_format(Folder *folder, json_t *root) {
    json_int_t format = json_integer_value(json_object_get(root, "gcd_export"));
    if (format < 1)
        arena_fail(&folder->arena, ERROR_INVALID, "torch_gcd.export() did not write it");
    if (format > EXPORT_FORMAT)
        arena_fail(&folder->arena, ERROR_UNSUPPORTED,
                   "it has format %lld, which needs a later gcd: this one reads up to %d", format,
                   EXPORT_FORMAT);
}

static void require_checksum(Folder *folder, json_t *root) {
    const size_t flags = JSON_COMPACT | JSON_SORT_KEYS;
    const char *stated;
    folder_unpack(folder, root, "{s:s}", "checksum", &stated);
    stated = arena_format(&folder->arena, "%s", stated);
    json_object_del(root, "checksum");
    Bytes rest = {json_dumpb(root, NULL, 0, flags)};
    rest.data = NEW_ARRAY(&folder->arena, uint8_t, rest.len);
    json_dumpb(root, (char *)rest.data, rest.len, flags);
    if (strcmp(stated, folder_checksum(folder, rest)) != 0)
        arena_fail(&folder->arena, ERROR_INVALID,
                   "it is damaged or has been edited: it does not match its checksum");
}

static Names read_names(Folder *folder, json_t *list) {
    Names names = {0};
    folder_unpack(folder, list, "[]");
    for (size_t i = 0; i < json_array_size(list); i++) {
        const char *name;
        folder_unpack(folder, json_array_get(list, i), "s", &name);
        PUSH(&folder->arena, names, name);
    }
    return names;
}

static ExportedGraph *read_graph(Folder *folder, json_t *entry, const char *target) {
    ExportedGraph *graph = NEW(&folder->arena, ExportedGraph);
    json_t *weights;
    folder_unpack(folder, entry, "{s:s, s:o, s:{s?s}}", "text", &graph->text, "weights", &weights,
                  "kernels", target, &graph->kernels);
    graph->weights = read_names(folder, weights);
    return graph;
}

Manifest manifest_read(Folder *folder, const char *target) {
    Manifest manifest = {0};
    json_t *root = folder_parse(folder, folder_read(folder, MANIFEST)), *inputs, *outputs, *graphs;
    require_known_format(folder, root);
    require_checksum(folder, root);
    folder_unpack(folder, root, "{s:o, s:o, s:s, s:s, s:o}", "inputs", &inputs, "outputs", &outputs,
                  "weights", &manifest.weights, "example", &manifest.example, "graphs", &graphs);
    manifest.inputs = read_names(folder, inputs);
    manifest.outputs = read_names(folder, outputs);
    for (size_t i = 0; i < json_array_size(graphs); i++)
        PUSH(&folder->arena, manifest.graphs,
             read_graph(folder, json_array_get(graphs, i), target));
    if (!manifest.graphs.count)
        arena_fail(&folder->arena, ERROR_INVALID, "it lists no graph");
    return manifest;
}
