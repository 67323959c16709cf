#include "daemon/server/server.h"

#include "common/log.h"

enum { STOPPING_TICK_MILLISECONDS = 2 };

double server_setting(const Server *server, SettingId id) {
    return server->config.settings[id].number;
}

void server_note_activity(Server *server) {
    server->last_active = log_clock();
    server->flush_due = true;
    server->is_tidy = false;
}

void server_wind_down(Server *server, Phase phase) {
    if (server->phase == SERVING) {
        uv_close((uv_handle_t *)&server->listener, NULL);
        uv_timer_set_repeat(&server->housekeeping, STOPPING_TICK_MILLISECONDS);
        uv_timer_again(&server->housekeeping);
    }
    server->phase = phase;
    server->accept_due = false;
    server->last_active = log_clock();
}

void server_stop(Server *server) {
    server_wind_down(server, STOPPING);
    address_give_up(&server->address);
}
